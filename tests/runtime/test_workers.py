"""A rank's forked data workers."""

import gc
import os
import weakref

from plait.core.garbage import uncollected
from plait.runtime.workers import Workers


class Cycle:
    def __init__(self):
        self.itself = self


def test_a_worker_leaves_its_parents_garbage_alone(tmp_path):
    """Collecting an earlier run's gloo group there is a segmentation fault."""
    with uncollected():
        weakref.finalize(Cycle(), lambda: (tmp_path / str(os.getpid())).touch())
        workers = Workers([None], 1)
    try:
        assert workers.pool.submit(gc.collect).result() >= 0 and workers.pool.submit(gc.isenabled).result()
    finally:
        workers.close()
    gc.collect()
    assert [file.name for file in tmp_path.iterdir()] == [str(os.getpid())]
