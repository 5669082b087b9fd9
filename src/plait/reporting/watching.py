"""Passes a run's events on to the display, the trackers and the user's callbacks."""

import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from plait.core.step import Step
from plait.distributed.events import Event, Listener, Started, Stepped, Validated, Warned
from plait.recipe import Recipe
from plait.reporting.progress import TrainingDisplay
from plait.reporting.trackers import TRACKERS, Tracker, require_trackers

Callback = Callable[[Step], object]


@contextmanager
def watching(recipe: Recipe, callbacks: Sequence[Callback]) -> Iterator[Listener]:
    require_trackers(recipe)
    with TrainingDisplay() as display:
        watchers, failed = _Watchers(display.show, callbacks), True
        try:
            yield watchers.tell
            failed = False
        except SystemExit:
            if not watchers.raised:
                raise
        finally:
            watchers.close(failed=failed)
        if watchers.raised:
            raise watchers.raised


class _Watchers:
    def __init__(self, show: Listener, callbacks: Sequence[Callback]) -> None:
        self.show, self.callbacks = show, callbacks
        self.trackers: dict[str, Tracker] = {}
        self.raised: Exception | None = None
        self.total = 0

    def tell(self, event: Event) -> None:
        self.show(event)
        match event:
            case Started():
                self.total = event.steps
                for name in dict.fromkeys(event.recipe.monitor.trackers):
                    with self._dispensable(name):
                        self.trackers[name] = TRACKERS[name](event)
            case Stepped(metrics, validation=validation):
                values = asdict(metrics)
                values["val_loss"] = validation.val_loss if validation else None
                self._log(metrics.step, values | {"tokens_per_s": metrics.backbone_tokens / metrics.step_s})
                self._call_back(Step(**values, total_steps=self.total))
            case Validated(step, late):
                self._log(step, {"val_loss": late.val_loss})

    def close(self, *, failed: bool) -> None:
        for name, tracker in list(self.trackers.items()):
            with self._dispensable(name):
                tracker.close(failed=failed)

    def _log(self, step: int, values: Mapping[str, Any]) -> None:
        known = {name: value for name, value in values.items() if value is not None and name != "step"}
        for name, tracker in list(self.trackers.items()):
            with self._dispensable(name):
                tracker.log(step, known)

    @contextmanager
    def _dispensable(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A tracker's server or login is no reason to lose a run.
            self.trackers.pop(name, None)
            self.show(Warned(f"The run goes on without {name}, which failed: {error}"))

    def _call_back(self, step: Step) -> None:
        try:
            for callback in () if self.raised else self.callbacks:
                callback(step)
        except Exception as error:
            # Only the main thread has the handler that turns a signal into a save.
            on_main = threading.current_thread() is threading.main_thread()
            if not (on_main and callable(signal.getsignal(signal.SIGTERM))):
                raise
            self.raised = error
            signal.raise_signal(signal.SIGTERM)
