"""Whatever ends a rank, as one message for the whole run."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from plait.core.errors import Failure, RankError

_LOST = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "remote process exited")


@contextmanager
def reporting_once(rank: int, claim: Callable[[], bool | None]) -> Iterator[None]:
    """A rank claims the report while still connected, so before its end can make another fail."""
    try:
        yield
    except Failure as failure:
        failure.is_to_report = claim()
        raise
    except Exception as error:
        explained = explain(rank, error)
        explained.is_to_report = claim()
        raise explained from error


def explain(rank: int, error: Exception) -> RankError:
    if isinstance(error, RuntimeError) and (
        sign := next((each for each in _LOST if each in str(error)), None)
    ):
        return RankError(f"rank {rank} has lost another rank, which was killed or cut off ({sign})")
    return RankError(f"rank {rank} failed:\n{''.join(traceback.format_exception(error)).rstrip()}")
