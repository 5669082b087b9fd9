"""The actor on each worker of a Dask cluster. It does what a local worker would."""

import pickle
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from plait.data.samples import SampleReader


class Producer:
    """It takes and gives pickles. Dask would unpack anything else in its event loop, and change its types."""

    readers: Sequence["SampleReader"] = ()

    def load(self, readers: bytes) -> None:
        self.readers = pickle.loads(readers)
        for reader in self.readers:
            reader.dataset.require_files()

    def run(self, call: bytes) -> bytes:
        return pickle.dumps(pickle.loads(call)(self.readers), pickle.HIGHEST_PROTOCOL)

    async def answer(self) -> None:
        """A coroutine runs in the event loop, and so does not queue behind `run`."""
