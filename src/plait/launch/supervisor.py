"""Watches the ranks that plait has started: relays their events and signals, and leaves none behind."""

import pickle
import queue
import subprocess
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

from plait.core.errors import Failure, RankError
from plait.distributed.events import Event, Listener, Stalled, Warned
from plait.distributed.stalls import stall_message
from plait.training.stopping import STOPPED_STATUS, Stop, deferring_signals

Rank = subprocess.Popen[bytes]
# An event, a rank's error, the number of a rank that has ended, or None for a signal.
Message = Event | Failure | int | None

_POLL_S = 0.5
_STOPPING = "Stopping. A step that is under way is finished and saved, unless Ctrl-C is pressed again."


def supervise(starts: Sequence[Callable[[], Rank]], listener: Listener, timeout: float) -> None:
    messages: queue.SimpleQueue[Message] = queue.SimpleQueue()
    ranks: list[Rank] = []
    with deferring_signals(lambda: messages.put(None)) as stop:
        try:
            ranks.extend(start() for start in starts)
            for rank, process in enumerate(ranks):
                threading.Thread(target=_relay, args=(rank, process, messages), daemon=True).start()
            _Watch(ranks, messages, listener, stop, timeout).run()
        finally:
            _end(ranks)
    if stop or any(process.returncode == STOPPED_STATUS for process in ranks):
        stop.leave()


@dataclass
class _Watch:
    ranks: list[Rank]
    messages: queue.SimpleQueue[Message]
    listener: Listener
    stop: Stop
    timeout: float
    frozen_s: dict[int, float] = field(default_factory=dict)
    told: bool = False

    def run(self) -> None:
        """Waits until all ranks end. It raises the first failure, and not those that follow from it."""
        running = len(self.ranks)
        while running:
            match message := self._next():
                case None:
                    self._pass_signal_on()
                case int():
                    running -= 1
                    if (status := self.ranks[message].wait()) not in (0, STOPPED_STATUS):
                        return self._fail(RankError(f"rank {message} exited with status {status}"))
                case Stalled():
                    raise RankError(message.message)
                case Failure():
                    return self._fail(message)
                case _:
                    self.listener(message)
        return None

    def _next(self) -> Message:
        while True:
            with suppress(queue.Empty):
                return self.messages.get(timeout=_POLL_S)
            self._check_not_frozen()

    def _pass_signal_on(self) -> None:
        if not self.told:
            self.told = True
            for process in self.ranks:
                process.terminate()
            self.listener(Warned(_STOPPING))

    def _fail(self, failure: Failure) -> None:
        """A killed rank says nothing, while its peers report the connection that it dropped."""
        for rank, process in enumerate(self.ranks):
            with suppress(subprocess.TimeoutExpired):
                if (number := -process.wait(timeout=0.05)) > 0:
                    # Before the first step and after the last there is nothing to save, so a rank just ends.
                    if self.stop and number in (self.stop.signal, STOPPED_STATUS - 128):
                        return
                    raise RankError(
                        f"rank {rank} was killed by signal {number}. If memory ran out, "
                        "lower parallel.microbatch_tokens or, on a CPU, parallel.devices."
                    )
        raise failure

    def _check_not_frozen(self) -> None:
        """Finds a stopped process where no watchdog would: before the rendezvous, or with a single rank."""
        for rank, process in enumerate(self.ranks):
            with suppress(psutil.NoSuchProcess):
                frozen = psutil.Process(process.pid).status() == psutil.STATUS_STOPPED
                self.frozen_s[rank] = self.frozen_s.get(rank, 0.0) + _POLL_S if frozen else 0.0
            if self.frozen_s.get(rank, 0.0) > 1.5 * self.timeout + 2:
                line = f"rank {rank} (process {process.pid}) is stopped by a signal"
                raise RankError(stall_message([line], 1, self.timeout))


def _relay(rank: int, process: Rank, messages: queue.SimpleQueue[Message]) -> None:
    assert process.stdout is not None
    with process.stdout, suppress(EOFError, pickle.UnpicklingError):
        while True:
            messages.put(pickle.load(process.stdout))
    messages.put(rank)


def _end(ranks: Sequence[Rank]) -> None:
    """Kills the ranks and their workers, since a frozen worker would not notice its rank's end."""
    workers: list[psutil.Process] = []
    for process in (each for each in ranks if each.poll() is None):
        with suppress(psutil.NoSuchProcess):
            workers += psutil.Process(process.pid).children(recursive=True)
        process.kill()
    for member in workers:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    for process in ranks:
        process.wait()
