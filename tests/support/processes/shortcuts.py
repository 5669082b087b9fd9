"""Spares a process that makes many runs from repeating work whose result cannot differ."""

import json
from contextlib import contextmanager, nullcontext
from functools import cache, lru_cache
from pathlib import Path
from unittest import mock


@contextmanager
def sizing_generators_once():
    from plait.models.diffusion import Diffusion

    size, sizes = Diffusion.size, {}

    def remembered(generator):
        if (key := json.dumps(generator.spec, default=str)) not in sizes:
            sizes[key] = size(generator)
        return sizes[key]

    with mock.patch.object(Diffusion, "size", remembered):
        yield


@contextmanager
def on_one_thread():
    """A second thread gains a tiny model nothing, and the test beside it needs the core."""
    from plait.distributed import hardware

    # With the thread goes the rate of the device, which is timed once.
    with mock.patch.multiple(hardware, thread_count=lambda *_: 1, matmul_rate=_cached(hardware.matmul_rate)):
        yield


@cache
def _cached(function):
    return cache(function)


@contextmanager
def keeping_weight_files_open():
    """plait opens a file for each tensor, and the header of a tiny model's is most of the file."""
    from plait.models.weights import tensor_files

    safe_open = tensor_files.safe_open

    @lru_cache(32)
    def opened(path, framework, version):
        return safe_open(path, framework)

    def kept_open(path, framework):
        status = Path(path).stat()
        return nullcontext(opened(path, framework, (status.st_ino, status.st_mtime_ns)))

    with mock.patch.object(tensor_files, "safe_open", kept_open):
        yield
