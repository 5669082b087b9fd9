"""Tasks that a Dask worker can import quickly."""

import os
import time

from plait.core.errors import PlaitError


def pid_after(seconds, _readers):
    time.sleep(seconds)
    return os.getpid()


def count_readers(readers):
    return len(readers)


def run_out_of_room(_readers):
    raise OSError("no room")


def fail(_readers):
    raise PlaitError("as it was raised")


def die(_readers):
    os._exit(1)
