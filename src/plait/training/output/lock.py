"""Locks the output folder for one run, and checks that all its ranks see it."""

import inspect
import os
import shutil
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from uuid import uuid4

from filelock import FileLock, Timeout

from plait.core.errors import PlaitError
from plait.distributed.world import World
from plait.training.output.folder import Output

# Time for the processes of a run that has just been killed to end.
_LOCK_PATIENCE_S = 3.0
# Time for a network file system to show a new file to the other nodes.
_SHARING_PATIENCE_S = 90.0
_HOLDER = "holder"
# Newer versions would fall back on a marker file, which a lost node would leave behind.
_KERNEL_LOCKS_ONLY: dict[str, Any] = dict.fromkeys(
    inspect.signature(FileLock.__init__).parameters.keys() & {"fallback_to_soft"}, False
)


@contextmanager
def lock_output(
    output: Output, world: World, timeout: float, warn: Callable[[str], None], *, again: bool
) -> Iterator[None]:
    """Where a launcher has started the run `again`, a file server may need time to give a lost node up."""
    with ExitStack() as stack:
        patience = timeout if again else _LOCK_PATIENCE_S
        token = world.from_rank0(lambda: stack.enter_context(locked(output, patience, warn)))
        deadline = time.monotonic() + min(timeout, _SHARING_PATIENCE_S)
        with world.together():
            while not _holder(output).startswith(token):
                if time.monotonic() > deadline:
                    raise PlaitError(
                        f"output: rank {world.rank} does not see what rank 0 wrote to {output.folder}; "
                        "choose a folder on a file system that all nodes share"
                    )
                time.sleep(0.2)
        yield


@contextmanager
def locked(output: Output, patience: float, warn: Callable[[str], None]) -> Iterator[str]:
    """Yields the token that it writes to the folder. The kernel frees the lock however its holder ends."""
    lock, token = FileLock(output.folder / ".plait-lock", **_KERNEL_LOCKS_ONLY), uuid4().hex
    with output.writing():
        try:
            lock.acquire(patience)
        except Timeout:
            holder = _holder(output).partition(" ")[2] or "one that is starting"
            raise PlaitError(
                f"output: {output.folder} is in use by another run ({holder}); "
                "stop that one, or choose another folder"
            ) from None
        except NotImplementedError:
            raise OSError("its file system has no locks; Lustre needs the mount option flock") from None
    try:
        with output.writing():
            if step := output.checkpoints.interrupted():
                warn(f"The checkpoint of step {step} was cut short, and is dropped.")
            _clear_scratch(output)
            output.scratch.mkdir()
            (output.scratch / _HOLDER).write_text(f"{token} process {os.getpid()} on {socket.gethostname()}")
        yield token
        # Not after a failure, when a save may still be under way there.
        with suppress(OSError):
            _clear_scratch(output)
    finally:
        lock.release()


def _clear_scratch(output: Output) -> None:
    """Renames the folder first, so that a leftover process of an earlier run cannot publish half of it."""
    with suppress(FileNotFoundError):
        output.scratch.rename(output.scratch.with_name(f"{output.scratch.name}-{uuid4().hex}"))
    for folder in output.folder.glob(f"{output.scratch.name}-{'[0-9a-f]' * 32}"):
        shutil.rmtree(folder, ignore_errors=True)


def _holder(output: Output) -> str:
    with suppress(OSError):
        return (output.scratch / _HOLDER).read_text()
    return ""
