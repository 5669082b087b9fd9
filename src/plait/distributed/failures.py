"""Turns whatever ends a rank into one message for the whole run."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from plait.core.errors import Failure, RankError

_LOST = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "remote process exited")


@contextmanager
def reporting_once(rank: int, claim: Callable[[], bool | None]) -> Iterator[None]:
    """Lets one rank report a failure. It claims that while still connected, before its exit fails others."""
    try:
        yield
    except Failure as failure:
        failure.is_to_report = claim()
        raise
    except Exception as error:
        explained = explain(rank, error)
        explained.is_to_report = claim()
        # If the store is gone too, its host has exited, and that rank or its launcher has said why.
        if explained.is_to_report is None and _sign_of_loss(error):
            explained.is_to_report = False
        raise explained from error


def explain(rank: int, error: Exception) -> RankError:
    if sign := _sign_of_loss(error):
        return RankError(f"rank {rank} has lost another rank, which was killed or cut off ({sign})")
    return RankError(f"rank {rank} failed:\n{''.join(traceback.format_exception(error)).rstrip()}")


def _sign_of_loss(error: Exception) -> str | None:
    return next((each for each in _LOST if isinstance(error, RuntimeError) and each in str(error)), None)
