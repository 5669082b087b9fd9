"""What `torch.cuda` has of streams and events, on a ledger's clocks. InputPrefetcher and FSDP2 use them.

A side stream has a clock for its transfers only. Its kernels are charged to the computing stream, since they
take the same memory's bandwidth.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.traced_gpu.ledger import Ledger
from plait.cost.cluster import PER_NODE


class Event:
    def __init__(self, streams: "Streams") -> None:
        self.streams, self.time = streams, 0.0

    def record(self, stream: "Stream | None" = None) -> "Event":
        self.time = (stream or self.streams.current_stream()).now
        return self


class Stream:
    def __init__(self, streams: "Streams") -> None:
        self.streams, self._clock = streams, 0.0

    @property
    def now(self) -> float:
        return self.streams.ledger.device if self is self.streams.computing else self._clock

    def wait_until(self, time: float, cause: str = "event") -> None:
        if self is self.streams.computing:
            self.streams.ledger.stall("transfers", cause, time)
        self._clock = max(self._clock, time)

    def record_event(self) -> Event:
        return Event(self.streams).record(self)

    def wait_event(self, event: Event) -> None:
        self.wait_until(event.time)

    def wait_stream(self, other: "Stream") -> None:
        self.wait_until(other.now)


class Streams:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self._current = self.computing = Stream(self)

    def Stream(self, *_: object, **__: object) -> Stream:
        return Stream(self)

    def Event(self) -> Event:
        return Event(self)

    def current_stream(self) -> "Stream":
        return self._current

    def current_device(self) -> None:
        """Meta has no index."""

    def device_count(self) -> int:
        return PER_NODE

    def is_available(self) -> bool:
        return True

    @contextmanager
    def stream(self, stream: "Stream") -> Iterator[None]:
        before, self._current = self._current, stream
        try:
            yield
        finally:
            self._current = before
