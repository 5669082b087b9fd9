"""Keeps Python's collector from searching where there is nothing to find."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_gc() -> Iterator[None]:
    """Disables the collector, for work that makes a million objects and hardly a cycle."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def frozen_for_gc() -> Iterator[None]:
    """Freezes the objects made inside, which speeds up importing torch by a quarter. For our own
    processes."""
    with without_gc():
        yield
        gc.freeze()
