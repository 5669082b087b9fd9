"""Large arrays from a forked worker to its rank, through files in memory.

Unpickling a step's pixels from the pool's pipe would hold the GIL against the thread that launches kernels.
Reading a file does not. Unlike shared memory, these files need no room in /dev/shm, and no one removes them.
"""

import os
import pickle
import socket
import threading
from contextlib import suppress
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np

# Smaller arrays are quicker through the pipe.
_LEAST_BYTES = 2**17


class Parcel(NamedTuple):
    pickled: bytes
    sizes: list[int]
    """The sizes of the arrays that are left out of the pickle."""
    name: bytes


class Handover:
    """Made before the fork, so that both sides have its sockets."""

    def __init__(self) -> None:
        self._rank_end, self._worker_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._arrived: dict[bytes, int] = {}
        self._receiving = threading.Lock()

    def pack(self, value: object) -> Parcel:
        """Packs a task's result in the worker."""
        large: list[memoryview] = []

        def stays(buffer: pickle.PickleBuffer) -> bool:
            if is_large := buffer.raw().nbytes >= _LEAST_BYTES:
                large.append(buffer.raw())
            return not is_large

        pickled, name = pickle.dumps(value, 5, buffer_callback=stays), uuid4().bytes
        if not large:
            return Parcel(pickled, [], b"")
        # A limit on the size of files also holds for these.
        with suppress(OSError), os.fdopen(os.memfd_create("plait-arrays"), "wb") as file:
            file.writelines(large)
            file.flush()
            socket.send_fds(self._worker_end, [name], [file.fileno()])
            return Parcel(pickled, list(map(len, large)), name)
        return Parcel(pickle.dumps(value, 5), [], b"")

    def unpack(self, parcel: Parcel) -> Any:
        """Unpacks a result in the rank. Results may be unpacked in any order."""
        buffers = [np.empty(size, np.uint8) for size in parcel.sizes]
        if buffers:
            with self._receiving:
                while parcel.name not in self._arrived:
                    name, (descriptor,), *_ = socket.recv_fds(self._rank_end, len(parcel.name), 1)
                    self._arrived[name] = descriptor
            with os.fdopen(self._arrived.pop(parcel.name), "rb") as file:
                file.seek(0)
                for buffer in buffers:
                    file.readinto(buffer.data)
        return pickle.loads(parcel.pickled, buffers=[buffer.data for buffer in buffers])

    def close(self) -> None:
        self._rank_end.close()
        self._worker_end.close()
