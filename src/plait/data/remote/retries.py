"""The one loop that repeats a failed request to a server."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 5.0


def with_retries(request: Callable[[], T], may_retry: Callable[[Exception, int, float], bool]) -> T:
    """Backs off exponentially. `may_retry` is given the error, and the tries and seconds spent so far."""
    began, tries, pause = time.monotonic(), 1, FIRST_PAUSE_SECONDS
    while True:
        try:
            return request()
        except Exception as error:
            if not may_retry(error, tries, time.monotonic() - began):
                raise
        time.sleep(pause)
        tries, pause = tries + 1, min(2 * pause, _LONGEST_PAUSE_SECONDS)
