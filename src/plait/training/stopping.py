"""Defers SIGTERM and Ctrl-C, so that the run can stop at the end of a step."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

STOPPED_STATUS = 128 + signal.SIGTERM


class Stop:
    def __init__(self) -> None:
        self.signal: int | None = None

    def __bool__(self) -> bool:
        return self.signal is not None

    def leave(self) -> NoReturn:
        """Exits as the signal would have, and never with status 0, which a launcher takes for success."""
        raise KeyboardInterrupt if self.signal == signal.SIGINT else SystemExit(STOPPED_STATUS)


@contextmanager
def deferring_signals(heard: Callable[[], None] = lambda: None) -> Iterator[Stop]:
    """A second Ctrl-C is not deferred. A second SIGTERM is, since Slurm and a launcher may each send one."""
    stop = Stop()

    def note(number: int, _: object) -> None:
        if number == stop.signal == signal.SIGINT:
            raise KeyboardInterrupt
        stop.signal = stop.signal or number
        heard()

    on_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if on_main else ()
    before = {each: signal.signal(each, note) for each in numbers if signal.getsignal(each) != signal.SIG_IGN}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
