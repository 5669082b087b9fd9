"""The commands, as functions. Each imports what it needs, so that `import plait` stays quick."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from plait.core.step import Step

if TYPE_CHECKING:
    import torch

_Path = str | os.PathLike[str]
_Recipe = _Path | Mapping[str, Any]

DEMO_FOLDER = Path("runs/demo")
MAX_NEW_TOKENS = 256


def train(
    recipe: _Recipe,
    overrides: Sequence[str] = (),
    *,
    restart: bool = False,
    callbacks: Sequence[Callable[[Step], object]] = (),
) -> Path:
    """Train, and return the folder that holds the trained model.

    `recipe` is a YAML file or a mapping of the same form, and `overrides` are `dotted.key=value`.
    A run resumes from its output's newest checkpoint, unless it is to `restart`. Bad input raises
    `PlaitError`. Ctrl-C and SIGTERM save a checkpoint, and then raise `KeyboardInterrupt` or `SystemExit`.
    Each of `callbacks` is told of every step. If one raises, the run likewise saves and then raises that.
    """
    from plait.launch import launcher
    from plait.recipe import load_recipe
    from plait.reporting.watching import watching
    from plait.training.output.folder import Output
    from plait.training.resume.stored_run import load_resuming

    loaded, kept = (load_recipe(recipe, overrides), {}) if restart else load_resuming(recipe, overrides)
    with watching(loaded, callbacks) as listener:
        launcher.train(loaded, listener, restart=restart, kept=kept)
    return Output(loaded.output).model


def export(
    output: _Path, overrides: Sequence[str] = (), *, step: int | None = None, to: _Path | None = None
) -> Path:
    """Write a run's newest checkpoint, or that of a `step`, as a Hugging Face folder, and return the folder.

    `overrides` can say where the base model is now, as in `model.pretrained=FOLDER`.
    """
    from plait.training import export

    target = None if to is None else Path(to).expanduser().resolve()
    return export.export(Path(output).expanduser().absolute(), overrides, step, target)


def profile(recipe: _Recipe, overrides: Sequence[str] = (), *, to: _Path | None = None) -> Path | None:
    """Measure the model's blocks and the links on the devices at hand, for `train` to plan from.

    Returns the cluster file: `to`, or else the one in the cache. Under torchrun only rank 0 has it.
    """
    from plait.launch import launcher
    from plait.recipe import load_recipe
    from plait.reporting.progress import TrainingDisplay

    with TrainingDisplay() as display:
        launcher.profile(
            load_recipe(recipe, overrides), display.show, file=None if to is None else Path(to).absolute()
        )
    return display.profile


def plan(
    recipe: _Recipe, overrides: Sequence[str] = (), *, cluster: _Path, kernels: str = "plait"
) -> dict[str, Any]:
    """The best plan for a cluster, as `simulate` gives it, with its `recipe` lines and its `runners_up`."""
    from plait.recipe import load_recipe
    from plait.reporting import plans

    return plans.plan(load_recipe(recipe, overrides), cluster, kernels)


def simulate(
    recipe: _Recipe,
    overrides: Sequence[str] = (),
    *,
    cluster: _Path,
    kernels: str = "plait",
    to: _Path | None = None,
) -> dict[str, Any]:
    """Predict a run on a cluster file, or on a preset such as `h100:64`. `to` is a folder for the results.

    `kernels` is `plait` for those that plait runs, or `megatron` for fused ones, to compare with papers.
    """
    from plait.recipe import load_recipe
    from plait.reporting import simulation

    return simulation.simulate(
        load_recipe(recipe, overrides), cluster, kernels, None if to is None else Path(to)
    )


def verify(recipe: _Recipe, overrides: Sequence[str] = (), *, cluster: _Path | None = None) -> dict[str, Any]:
    """Run the layout on CPU ranks with a shrunken model, and compare its gradients with one process's.

    With a `cluster`, whatever the recipe leaves open is planned for that. The verdict is under `passed`.
    """
    from plait.recipe import load_recipe
    from plait.verification import verdict

    return verdict.verify(load_recipe(recipe, overrides), cluster)


def report(output: _Path) -> Path:
    """Write one self-contained page about the run or the simulation in a folder, and return its path."""
    from plait.reporting.page.writing import write_report

    return write_report(Path(output).expanduser())


def check_data(
    recipe: _Recipe, overrides: Sequence[str] = (), *, shapes: _Path | None = None
) -> dict[str, Any]:
    """Read and decode every row, and report the bad ones, the lengths and the imbalance to expect.

    `shapes` is a file to write, which `plan` and `simulate` take as `data.shapes`.
    """
    from plait.recipe import load_recipe
    from plait.reporting import checking

    return checking.check(
        load_recipe(recipe, overrides), None if shapes is None else Path(shapes).expanduser()
    )


def load(folder: _Path, *, dtype: "str | torch.dtype" = "float32") -> Any:
    """A trained model, as a transformers `PreTrainedModel` in `dtype` on the CPU.

    It also has its `tokenizer`, and `prepare(row, media_root=".")`, which turns a row of training data
    into the arguments of `forward` or, if the row ends with a question, of `generate`.
    """
    from plait.inference.loading import load_model

    return load_model(folder, dtype)


def generate(
    model: Any,
    prompt: str,
    *,
    images: Sequence[_Path] = (),
    audios: Sequence[_Path] = (),
    videos: Sequence[_Path] = (),
    draw: _Path | None = None,
    max_new_tokens: int = MAX_NEW_TOKENS,
    steps: int | None = None,
    guidance: float | None = None,
    seed: int = 0,
) -> str:
    """Ask a model, given as a folder or as what `load` returned, and return its answer.

    With `draw` it also generates an image into that file, by `steps` of denoising from `seed`'s noise.
    """
    from plait.inference.asking import ask

    media = {"images": images, "audios": audios, "videos": videos}
    return ask(model, prompt, media, draw, max_new_tokens, steps=steps, guidance=guidance, seed=seed)


def demo(folder: _Path = DEMO_FOLDER) -> None:
    """Train a small model, offline, on images and sounds made in `folder`, and show what it learned."""
    from plait.demonstration.run import run_demo

    run_demo(Path(folder))
