"""A run's progress: a live bar on a terminal, and plain lines in a log."""

import sys
import time
from collections import deque
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import Self

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from plait.core.step import StepMetrics
from plait.data.samples import Rejection
from plait.distributed.events import (
    AttentionChosen,
    DataRead,
    Event,
    Finished,
    Planned,
    Profiled,
    Profiling,
    RejectionSummary,
    Stalled,
    Started,
    Stepped,
    Stopped,
    Validated,
    Warned,
)
from plait.reporting.plans import describe
from plait.reporting.text import plain_console, printable
from plait.training.output.folder import Output

_REJECTIONS_SHOWN = 5
_LOG_INTERVAL_S = 10
_STEPS_AVERAGED = 50


def describe_rejection(rejection: Rejection) -> str:
    return printable(f"rejected {rejection}")


class TrainingDisplay:
    """Prints a run's events. Ranks other than 0 get no events, and so print nothing."""

    def __init__(self) -> None:
        self.console = plain_console()
        self.bar = Progress(
            BarColumn(bar_width=20),
            MofNCompleteColumn(),
            TimeRemainingColumn(elapsed_when_finished=True),
            TextColumn("{task.description}", markup=False),
            console=self.console,
            # By default it forgets steps after 30 s, and so never estimates a run of longer ones.
            speed_estimate_period=float("inf"),
        )
        self.started: Started | None = None
        self.profile: Path | None = None
        self.rejections, self.tally = 0, ""
        self.recent_seconds = deque[float](maxlen=_STEPS_AVERAGED)
        self.logged_at = -float("inf")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self.bar.live.is_started:
            self.bar.stop()
        if self.started and not error:
            output = Output(self.started.recipe.output)
            self.console.print(f"The trained model is in {output.model}")
            if self.started.adapted:
                self.console.print(f"Its adapter alone is in {output.adapter}")
            if self.tally:
                self.console.print(printable(self.tally), style="yellow")

    def show(self, event: Event) -> None:
        match event:
            case AttentionChosen(lines) | DataRead(lines):
                for line in lines:
                    self.console.print(printable(line))
            case Profiling():
                self.console.print("Measuring the model's blocks and the links")
            case Profiled():
                self._profiled(event)
            case Planned(parallel, seconds, peak):
                chosen = describe(parallel.strategy, parallel.layout.given, parallel.microbatch_tokens)
                if parallel.device_type == "cuda":
                    chosen += ", compiled" if parallel.compile else ", eager"
                time_ = f"{seconds:.3g} s a step and " if seconds else ""
                self.console.print(f"Planned {chosen}. Expect {time_}{peak / 1e9:.2g} GB of tensors.")
            case Started():
                self._start(event)
            case Stepped(metrics, validation=validation, skipped=skipped):
                self._step(metrics)
                if skipped:
                    self.console.print(
                        printable(f"step {metrics.step} is skipped: {skipped}"), style="yellow"
                    )
                if validation:
                    self.show(Validated(metrics.step, validation))
            case Validated(step, late):
                self.console.print(f"step {step}  val_loss {late.val_loss:.4f}")
            case Warned(text):
                self.console.print(printable(text), style="yellow")
            case RejectionSummary(text):
                self.tally = text
            case Stopped(step):
                self.console.print(f"Saved step {step} and stopped. The same command resumes from there.")
            case Finished(output):
                self.console.print(
                    printable(f"{output} holds a finished run, with its model in {Output(output).model}. ")
                    + "Pass --restart to train it afresh."
                )
            case Stalled(message):
                print(f"plait: {printable(message)}", file=sys.stderr, flush=True)
            case Rejection():
                self.rejections += 1
                if self.rejections <= _REJECTIONS_SHOWN:
                    self.console.print(describe_rejection(event), style="yellow")

    def _profiled(self, event: Profiled) -> None:
        self.profile, gpu = event.file, event.cluster.gpu
        links = f", linked at {gpu.inside.bandwidth / 1e9:.3g} GB/s" if len(event.cluster) > 1 else ""
        self.console.print(
            f"{len(event.cluster)} x {gpu.kind} of {gpu.flops / 1e12:.3g} TFLOP/s in {gpu.precision}{links}"
        )
        self.console.print(f"The cluster file is {printable(str(event.file))}")

    def _start(self, started: Started) -> None:
        self.started, parallel = started, started.recipe.parallel
        self.console.print(
            f"Training {started.trainable_parameters:,} parameters on {started.rows:,} rows "
            f"for {started.steps:,} steps: {parallel.devices} x {parallel.device_type}, "
            f"{started.recipe.train.precision}, {parallel.strategy}, "
            f"microbatches of {parallel.microbatch_tokens} tokens"
        )
        for part, layers in started.adapted.items():
            kinds = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in layers))
            self.console.print(f"LoRA on {len(layers)} Linears of the {part} part: {kinds}")
        if started.resumed_after is not None:
            self.console.print(f"Resuming from the checkpoint of step {started.resumed_after}")
        self.task = self.bar.add_task("", total=started.steps, completed=started.resumed_after or 0)
        if self.console.is_terminal:
            self.bar.start()

    def _step(self, metrics: StepMetrics) -> None:
        assert self.started is not None
        loss = "none" if metrics.loss is None else f"{metrics.loss:.4f}"
        speed = f"{metrics.backbone_tokens / metrics.step_s:,.0f} tokens/s"
        summary = f"loss {loss}  {speed}  mfu {metrics.mfu:.0%}"
        self.recent_seconds.append(metrics.step_s)
        if self.console.is_terminal:
            self.bar.update(self.task, completed=metrics.step, description=summary)
        elif metrics.step == self.started.steps or time.monotonic() - self.logged_at >= _LOG_INTERVAL_S:
            self.logged_at = time.monotonic()
            left = timedelta(seconds=round(fmean(self.recent_seconds) * (self.started.steps - metrics.step)))
            self.console.print(f"step {metrics.step}/{self.started.steps}  {summary}  {left} left")
