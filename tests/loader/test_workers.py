"""A rank's forked data workers."""

import gc
import os
import resource
import weakref

import numpy as np
import psutil
import pytest

from plait.core.garbage_collection import without_gc
from plait.loader.shared_memory import Handover
from plait.loader.workers import Workers
from tests.support.spies import spy


class Cycle:
    def __init__(self):
        self.itself = self


def test_a_worker_leaves_its_parents_garbage_alone(tmp_path):
    """Collecting an earlier run's gloo group there is a segmentation fault."""
    with without_gc():
        weakref.finalize(Cycle(), lambda: (tmp_path / str(os.getpid())).touch())
        workers = Workers([None], 1)
    try:
        assert workers.pool.submit(gc.collect).result() >= 0 and workers.pool.submit(gc.isenabled).result()
    finally:
        workers.close()
    gc.collect()
    assert [file.name for file in tmp_path.iterdir()] == [str(os.getpid())]


def arrays(_, seed, most_bytes=None):
    if most_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
    rng = np.random.default_rng(seed)
    pixels = rng.integers(256, size=(3, 300, 301), dtype=np.uint8)
    return [pixels, rng.random(7), rng.random((200, 300), np.float32).T, pixels[:, ::2]]


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs Linux")
@pytest.mark.parametrize("most_bytes", [None, 1000])
def test_large_arrays_come_outside_the_pipe_unless_files_are_limited(most_bytes):
    workers = Workers([None], 2)
    try:
        files = psutil.Process().num_fds()
        with spy(Handover, "unpack") as unpack:
            futures = [workers.submit(arrays, seed, most_bytes) for seed in range(40)]
            for seed, future in enumerate(futures):
                np.testing.assert_equal(future.result(), arrays(None, seed))
                assert all(array.flags.writeable for array in future.result())
        assert psutil.Process().num_fds() <= files
        with pytest.raises(ValueError, match="negative"):
            workers.submit(arrays, -1).result()
    finally:
        workers.close()
    assert {len(call.args[1].sizes) for call in unpack.call_args_list} == {0 if most_bytes else 2}
