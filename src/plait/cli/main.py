"""The commands and their flags."""

import atexit
import gc
import io
import json
import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from plait import api
from plait.core.errors import Failure, PlaitError
from plait.distributed.launchers import RankInfo, find_rank_info
from plait.reporting.text import printable

app = typer.Typer(
    help="Train multimodal LLMs with every device busy and every gradient exact.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
data_app = typer.Typer(help="Look at a recipe's data.", no_args_is_help=True)
app.add_typer(data_app, name="data")

RecipeFile = Annotated[Path, typer.Argument(metavar="RECIPE", help="A YAML recipe.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Overrides, such as train.lr=2e-5.")
]

ClusterName = Annotated[
    str, typer.Option(help="a100:N, a800:N, h100:N or h200:N for N GPUs, or a cluster file.")
]
KernelProfile = Annotated[
    str, typer.Option(help="plait for the kernels that plait runs, or megatron for fused ones, as in papers.")
]

_SHOWN_ROWS = 5
# torchrun ends every rank as soon as one exits, so the silent ones leave the first time to speak.
_SILENT_RANK_DELAY_S = 5


@app.command()
def demo(
    to: Annotated[Path, typer.Option(help="The folder for its data and its model.")] = api.DEMO_FOLDER,
) -> None:
    """Train a small model on data it makes itself, offline, and show what it learned."""
    api.demo(to)


@app.command()
def train(
    recipe: RecipeFile,
    overrides: Overrides = None,
    restart: Annotated[
        bool, typer.Option("--restart", help="Start afresh, whatever the output holds.")
    ] = False,
) -> None:
    """Start parallel.devices ranks, or join those of torchrun or srun, and train or resume."""
    api.train(recipe, overrides or (), restart=restart)


@app.command()
def export(
    output: Annotated[Path, typer.Argument(help="A run's output folder, or one of its checkpoints.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KEY=VALUE]...", help="Where the base is now, as in model.pretrained=FOLDER."
        ),
    ] = None,
    step: Annotated[int | None, typer.Option(help="The checkpoint's step: the newest by default.")] = None,
    to: Annotated[Path | None, typer.Option(help="A new folder: OUTPUT/export-STEP by default.")] = None,
) -> None:
    """Write a checkpoint as a Hugging Face folder."""
    print(f"The model is in {printable(str(api.export(output, overrides or (), step=step, to=to)))}")


@app.command()
def generate(
    folder: Annotated[Path, typer.Argument(help="A trained model, or the output folder that holds one.")],
    prompt: Annotated[str, typer.Option(help="What to ask.")],
    image: Annotated[list[Path] | None, typer.Option(help="An image to show it. May be repeated.")] = None,
    audio: Annotated[list[Path] | None, typer.Option(help="A clip to play it. May be repeated.")] = None,
    video: Annotated[list[Path] | None, typer.Option(help="A video to show it. May be repeated.")] = None,
    draw: Annotated[Path | None, typer.Option(help="Generate an image into this file.")] = None,
    max_new_tokens: Annotated[int, typer.Option(help="The longest answer.")] = api.MAX_NEW_TOKENS,
    steps: Annotated[int | None, typer.Option(help="Denoising steps for --draw: 30 by default.")] = None,
    guidance: Annotated[
        float | None,
        typer.Option(help="How closely --draw follows the prompt: 1 is unguided, 3 the default."),
    ] = None,
    seed: Annotated[int, typer.Option(help="The seed of the noise that --draw starts from.")] = 0,
) -> None:
    """Ask a trained model, which answers in text or generates an image."""
    text = api.generate(
        folder,
        prompt,
        images=image or (),
        audios=audio or (),
        videos=video or (),
        draw=draw,
        max_new_tokens=max_new_tokens,
        steps=steps,
        guidance=guidance,
        seed=seed,
    )
    if text or not draw:
        print(printable(text))
    if draw:
        print(f"The image is in {printable(str(draw))}", file=sys.stderr)


@app.command()
def profile(
    recipe: RecipeFile,
    overrides: Overrides = None,
    to: Annotated[Path | None, typer.Option(help="A cluster file to write, beside the cached one.")] = None,
) -> None:
    """Measure the model's blocks and the links of the devices at hand, for planning."""
    api.profile(recipe, overrides or (), to=to)


@app.command()
def plan(
    recipe: RecipeFile,
    cluster: ClusterName,
    overrides: Overrides = None,
    kernels: KernelProfile = "plait",
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON.")] = False,
) -> None:
    """Find a fast, simple plan that fits a cluster, without its GPUs."""
    from plait.reporting.plans import show_plan

    _print(api.plan(recipe, overrides or (), cluster=cluster, kernels=kernels), show_plan, as_json)


@app.command()
def simulate(
    recipe: RecipeFile,
    cluster: ClusterName,
    overrides: Overrides = None,
    kernels: KernelProfile = "plait",
    as_json: Annotated[bool, typer.Option("--json", help="Print the prediction as JSON.")] = False,
    to: Annotated[Path | None, typer.Option(help="A folder for the prediction and its timeline.")] = None,
) -> None:
    """Predict a run's step time, memory and idle time, without its GPUs."""
    from plait.reporting.simulation import show_simulation

    summary = api.simulate(recipe, overrides or (), cluster=cluster, kernels=kernels, to=to)
    _print(summary, show_simulation, as_json)


@app.command()
def verify(
    recipe: RecipeFile,
    overrides: Overrides = None,
    cluster: Annotated[str | None, typer.Option(help="Check the plan for this cluster, as in plan.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the verdict as JSON.")] = False,
) -> None:
    """Run this layout on CPU with a shrunken model, and compare it with one process."""
    if not as_json:
        print("Checking, which takes about a minute", flush=True)
    verdict = api.verify(recipe, overrides or (), cluster=cluster)
    print(json.dumps(verdict) if as_json else printable(verdict["explanation"]))
    raise typer.Exit(0 if verdict["passed"] else 1)


@app.command()
def report(
    output: Annotated[Path, typer.Argument(help="A run's output folder, or that of simulate --to.")],
) -> None:
    """Write one self-contained page about a run or a simulation, as OUTPUT/report.html."""
    print(f"The report is in {printable(str(api.report(output)))}")


@data_app.command()
def show(
    recipe: RecipeFile,
    overrides: Overrides = None,
    rows: Annotated[
        int | None,
        typer.Option(min=1, help=f"Accepted rows to show: {_SHOWN_ROWS} by default, all with --json."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="A line of ids and labels per row.")] = False,
) -> None:
    """Print rows as the model sees them, with the supervised text marked."""
    from plait.recipe import load_recipe
    from plait.reporting.rows import show_rows

    show_rows(
        load_recipe(recipe, overrides or ()), rows or (None if as_json else _SHOWN_ROWS), as_json=as_json
    )


@data_app.command()
def check(
    recipe: RecipeFile,
    overrides: Overrides = None,
    shapes: Annotated[
        Path | None, typer.Option(help="A shapes file to write, for plan and simulate.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Decode every row, and report the bad ones, the lengths and the imbalance to expect."""
    from plait.data.samples import Rejection
    from plait.reporting.check_report import show_check

    report = api.check_data(recipe, overrides or (), shapes=shapes)
    _print(report, show_check, as_json)
    for key, each in {"data.path": report, "data.validation": report["validation"]}.items():
        if each and not each["accepted"]:
            first = Rejection(**each["causes"][0]["examples"][0])
            raise PlaitError(f"{key}: every row is rejected, such as {first}")


def _print(result: dict[str, Any], show: Callable[[dict[str, Any]], None], as_json: bool) -> None:
    if as_json:
        print(json.dumps(result))
    else:
        show(result)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    atexit.register(gc.freeze)  # Searching torch's objects for cycles would delay the exit by a second.
    # SIGTERM becomes an exception, so that the ranks are stopped and the scratch folder is removed.
    if not (rank_info := find_rank_info()):
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app(prog_name="plait")
    except Failure as error:
        _fail(error, rank_info)


def _fail(error: Failure, rank_info: RankInfo | None) -> NoReturn:
    status = 2 if isinstance(error, PlaitError) else 1
    if not rank_info or (rank_info.local_rank == 0 if error.is_to_report is None else error.is_to_report):
        print(f"plait: {printable(str(error))}", file=sys.stderr, flush=True)
        # Under srun this rank may host the store, from which the others must learn that it has reported.
        time.sleep(_SILENT_RANK_DELAY_S if rank_info and rank_info.address else 0)
    else:
        time.sleep(_SILENT_RANK_DELAY_S)
    if rank_info:
        # Tidying up would wait for threads that wait for ranks that are gone.
        sys.stdout.flush()
        os._exit(status)
    sys.exit(status)
