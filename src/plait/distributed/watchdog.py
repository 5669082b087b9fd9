"""Ends a run that has stalled or failed elsewhere. It talks through the store, which no collective blocks.

Time is counted in heartbeats, so that a job that was suspended as a whole does not look stalled.
"""

import json
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import NoReturn

from torch._dynamo.callback import callback_handler
from torch.distributed import Store

from plait.distributed.flight_recorder import FlightRecord
from plait.distributed.stalls import Status, describe, stall_message, verdict

Activity = Callable[[], tuple[str, Sequence[int] | None]]
"""Returns what a rank is doing and which ranks it waits for. It is called once a heartbeat."""

_BEATS_PER_TIMEOUT, _LONGEST_BEAT_S = 8, 15.0
_FAILED = "failed"
# Time for the reporting rank to print, before another's exit makes the launcher end them all.
_SPEAKING_S = 5.0


class Watchdog:
    def __init__(
        self, store: Store, rank: int, ranks: int, timeout: float, alarm: Callable[[str], None]
    ) -> None:
        self._store, self._rank, self._timeout, self._alarm = store, rank, timeout, alarm
        self._beat_s = min(timeout / _BEATS_PER_TIMEOUT, _LONGEST_BEAT_S)
        # Only a few ranks read every status, or thousands would swamp the store. The others watch those.
        judges = sorted({0, ranks // 2, ranks - 1})
        self._is_judge, self._ranks = rank in judges, ranks
        self._watched = range(ranks) if self._is_judge else judges
        self._activity: tuple[str | Activity, bool] = "sets up", True
        self._moves = self._gathers = 0
        self._heard: dict[int, int] = {}
        self._unheard = Counter[int]()
        self._answered, self._failed_at, self._closed = 0, 0, threading.Event()
        self._is_compiling = self._has_recorded = False
        self.step: int | None = None
        self.record: FlightRecord | None = None
        threading.Thread(target=self._watch, name="plait-watchdog", daemon=True).start()

    def doing(self, activity: str | Activity, *, untimed: bool = False) -> None:
        """Notes progress. An activity that is `untimed` has no time limit, so long as every rank is alive."""
        self._activity = activity, untimed
        self.moved()

    @contextmanager
    def timed(self, activity: str) -> Iterator[None]:
        """Applies the time limit to collectives within an activity that has none."""
        before, untimed = self._activity
        self.doing(activity)
        yield
        self.doing(before, untimed=untimed)

    @contextmanager
    def untimed_while_compiling(self) -> Iterator[None]:
        """Lifts the time limit only while the compiler works, so that a hang afterwards is still found."""

        def note(is_compiling: bool, _: object) -> None:
            self._is_compiling = is_compiling
            self.moved()

        start, end = partial(note, True), partial(note, False)
        callback_handler.register_start_callback(start)
        callback_handler.register_end_callback(end)
        try:
            yield
        finally:
            # Resetting the compiler removes them too.
            with suppress(ValueError):
                callback_handler.remove_start_callback(start)
                callback_handler.remove_end_callback(end)

    def moved(self) -> None:
        self._moves += 1

    @contextmanager
    def gathering(self) -> Iterator[None]:
        """Tells a rank whose data are late from those that wait for its shapes."""
        self._gathers += 1
        try:
            yield
        finally:
            self._gathers -= 1

    def claim_failure(self) -> bool | None:
        """Returns True on the one rank that is to report a failure. None if the store does not answer."""
        answers: list[bool] = []
        _aside(lambda: answers.append(self._store.add(_FAILED, 1) == 1)).join(_SPEAKING_S)
        return answers[0] if answers else None

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        beat, moved_at, moves, asking = 0, 0, -1, None
        while not self._closed.wait(self._beat_s):
            beat += 1
            if moves != self._moves:
                moved_at, moves = beat, self._moves
            status = self._status(beat, (beat - moved_at) * self._beat_s)
            self._keep_record(status)
            if (beat - max(moved_at, self._answered)) * self._beat_s > 1.5 * self._timeout:
                lost = ", and cannot reach the others' store, which rank 0 or its torchrun keeps"
                message = stall_message([describe(self._rank, status) + lost], self._ranks, self._timeout)
                self._end(message if self._is_judge else None)
            if not (asking and asking.is_alive()):
                asking = _aside(partial(self._exchange, status))

    def _keep_record(self, status: Status) -> None:
        """Dumps the flight record ahead of the verdict, after which a launcher ends the ranks at once."""
        is_stalling = status.still_s >= 0.75 * self._timeout and not status.untimed
        if self.record and is_stalling != self._has_recorded:
            self._has_recorded = is_stalling
            _aside(self.record.write if is_stalling else self.record.discard)

    def _status(self, beat: int, still_s: float) -> Status:
        activity, untimed = self._activity
        doing, peers = (activity, None if self._gathers else ()) if isinstance(activity, str) else activity()
        during = "" if self.step is None else f" in step {self.step}"
        everyone = self._ranks > 1 and (peers is None or len(peers) == self._ranks)
        others = None if everyone else [peer for peer in peers or () if peer != self._rank]
        return Status(beat, doing + during, others, still_s, untimed or self._is_compiling)

    def _exchange(self, status: Status) -> None:
        self._store.set(f"status {self._rank}", json.dumps(status))
        self._answered = status.beat
        if self._store.check([_FAILED]):
            self._failed_at = self._failed_at or status.beat
            if (status.beat - self._failed_at) * self._beat_s >= 2 * _SPEAKING_S:
                self._end(None)
        elif status.still_s < self._timeout / 4:
            self._unheard.clear()
        elif found := self._judge(self._read_statuses(), status.still_s):
            self._end(found)

    def _read_statuses(self) -> dict[int, Status]:
        keys = {rank: f"status {rank}" for rank in self._watched}
        if not self._store.check(list(keys.values())):
            keys = {rank: key for rank, key in keys.items() if self._store.check([key])}
        heard = dict(zip(keys, self._store.multi_get(list(keys.values())), strict=True))
        return {rank: Status(*json.loads(heard.get(rank, b"[]"))) for rank in self._watched}

    def _judge(self, statuses: dict[int, Status], still_s: float) -> str | None:
        for rank, status in statuses.items():
            self._unheard[rank] = self._unheard[rank] + 1 if self._heard.get(rank) == status.beat else 0
            self._heard[rank] = status.beat
        silent = [rank for rank in statuses if self._unheard[rank] * self._beat_s >= 0.75 * self._timeout]
        if still_s < self._timeout or not (self._is_judge or len(silent) == len(statuses)):
            return None
        # A rank that froze in a stalled state must be seen to be silent before the others are blamed.
        if not silent and any(self._unheard[rank] > 1 for rank in statuses):
            return None
        return verdict(statuses, silent, self._timeout)

    def _end(self, message: str | None) -> None:
        if self._closed.is_set():
            return
        self.close()
        speaks = message is not None and self.claim_failure() is not False
        if message and speaks:
            _aside(partial(self._alarm, message)).join(_SPEAKING_S)
        _exit_after(1.0 if speaks else _SPEAKING_S)


def _exit_after(seconds: float) -> NoReturn:
    """The main thread is inside a call that will not return, so no exception can reach it."""
    time.sleep(seconds)
    os._exit(1)


def _aside(call: Callable[[], None]) -> threading.Thread:
    """Calls in a daemon thread, since a frozen store blocks its callers, and a dead one raises."""

    def quietly() -> None:
        with suppress(RuntimeError):
            call()

    thread = threading.Thread(target=quietly, daemon=True)
    thread.start()
    return thread
