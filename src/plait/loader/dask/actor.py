"""The actor on each worker of a Dask cluster. It does what a local worker would."""

import os
import pickle
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from plait.data.samples import SampleReader


class Lost(Exception):
    """A call did not reach a producer, or its answer did not come back."""


class Forgotten(Lost):
    """The worker is there, but has restarted at its old address."""


class Producer:
    """It takes and gives pickles. Dask would unpack anything else in its event loop, and change its types."""

    _readers: Sequence["SampleReader"] | None = None

    def load(self, readers: bytes) -> None:
        loaded = pickle.loads(readers)
        for reader in loaded:
            reader.dataset.arrive()
        # As in a local worker. Only a nanny would see to it, and threads may change how a sum is rounded.
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)
        self._readers = loaded

    def run(self, call: bytes) -> bytes:
        return pickle.dumps(pickle.loads(call)(self._loaded()), pickle.HIGHEST_PROTOCOL)

    async def answer(self) -> None:
        """A coroutine runs in the event loop, and so does not queue behind `run`."""
        self._loaded()

    def _loaded(self) -> Sequence["SampleReader"]:
        # Dask makes a lost actor anew under the same key.
        if self._readers is None:
            raise Forgotten
        return self._readers
