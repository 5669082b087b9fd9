"""The process that the tests of plait and of its benchmarks run in, and their order."""

import gc
import os
import signal
import tempfile

import pytest

from plait.core.caches import cache_folder
from tests.support.checkout import PYTHONPATH

# The longest files run first, so that the workers end together.
LONGEST = [
    "test_exact_compiled.py",
    "test_exact_layouts.py",
    "test_exact_composed.py",
    "test_gpu.py",
    "test_real_model.py",
    "test_real_stages.py",
    "test_faults.py",
    "test_launchers.py",
    "test_remote.py",
    "test_real_video.py",
    "test_traced_gpu.py",
    "test_exact.py",
    "test_rehearse.py",
    "test_demo.py",
    "test_verify.py",
    "test_train.py",
]


def pytest_configure(config):
    # Compiled kernels take minutes to build and are keyed by their source, so they outlast the session.
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_folder() / "inductor"))
    # Profiles and downloads do not.
    cache = tempfile.TemporaryDirectory(prefix="plait-cache-")
    config.add_cleanup(cache.cleanup)
    os.environ.update(PLAIT_CACHE=cache.name, PYTHONPATH=PYTHONPATH, PYTHONUNBUFFERED="1")
    # Tests run side by side, and threads that spin while they wait would slow each other tenfold.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # A shell's background job ignores Ctrl-C, and so would every process that a test starts.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The libraries and the tests last for the session, so the garbage collector need never search them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    places = {name: place for place, name in enumerate(LONGEST)}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))
