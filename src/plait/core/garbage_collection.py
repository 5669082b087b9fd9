"""Keeps Python's collector from searching where there is nothing to find."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_gc() -> Iterator[None]:
    """For work that makes a million objects and hardly a cycle."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def frozen_for_gc() -> Iterator[None]:
    """Takes a quarter off importing torch and transformers. Only for processes of our own."""
    with without_gc():
        yield
        gc.freeze()
