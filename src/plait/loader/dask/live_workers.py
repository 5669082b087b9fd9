"""Which Dask workers have a producer that answers. Rank 0 finds out, and the other ranks read it."""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

from distributed import Client
from distributed.core import Status
from distributed.protocol.serialize import to_serialize

from plait.core.errors import cause_of
from plait.loader.dask.actor import Forgotten, Lost, Producer

# Together they tell of a cluster that has gone silent within a minute.
SILENT_SECONDS, EMPTY_SECONDS = 15.0, 30.0
POLL_SECONDS = 0.5
# Loading imports torch and transformers, perhaps from a slow shared disk.
_LOADING_SECONDS = 600.0

LiveActors = dict[str, str]
"""The key of each ready worker's actor, by the worker's address."""


class NoProducers(Exception):
    """The rest of a sentence about the cluster."""


async def call(client: Client, address: str, key: str, method: str, *arguments: bytes) -> Any:
    """Sends an actor's request directly: `distributed.Actor`'s futures cannot be cancelled, and may hang."""
    try:
        reply = await client.rpc(address).actor_execute(
            function=method, actor=key, args=list(map(to_serialize, arguments)), kwargs={}
        )
    except OSError as error:
        raise Lost(cause_of(error)) from None
    except RuntimeError:
        # A client that has lost its scheduler closes its connections to the workers too.
        if client.rpc.status == Status.running:
            raise
        raise Lost("the client has closed") from None
    except KeyError:
        raise Forgotten from None
    if reply["status"] != "OK":
        raise reply["exception"]
    return reply["result"]


@dataclass
class Follower:
    client: Client
    run: str

    async def live_actors(self) -> LiveActors:
        news = await self.client.get_metadata(self.run, {})
        if "problem" in news:
            raise NoProducers(news["problem"])
        return news.get("ready", {})

    def leave(self) -> None:
        pass


class Leader:
    """The scheduler gets one task for each worker, and after that is only asked who is there."""

    def __init__(self, client: Client, run: str, readers: bytes) -> None:
        self._client, self._run, self._readers = client, run, readers
        self._tending: dict[str, asyncio.Task[None]] = {}
        self._ready: LiveActors = {}
        self._published: LiveActors = {}
        self._loading: set[str] = set()
        self._numbers, self._last_hope, self._refusal = count(), time.monotonic(), ""

    async def live_actors(self) -> LiveActors:
        present = await self._client.nthreads()
        for address in self._tending.keys() - present.keys():
            self._tending.pop(address).cancel()
        for address in present.keys() - self._tending.keys():
            self._tending[address] = asyncio.create_task(self._tend(address))
        if self._ready or self._loading:
            self._last_hope = time.monotonic()
        elif time.monotonic() - self._last_hope > EMPTY_SECONDS:
            problem = f"has had no usable worker for {EMPTY_SECONDS:g} s{self._refusal}"
            await self._client.set_metadata(self._run, {"problem": problem})
            raise NoProducers(problem)
        if self._ready != self._published:
            self._published = dict(self._ready)
            await self._client.set_metadata(self._run, {"ready": self._published})
        return self._published

    def leave(self) -> None:
        for task in self._tending.values():
            task.cancel()

    async def _tend(self, address: str) -> None:
        while True:
            with suppress(Forgotten):
                return await self._keep_producer(address)

    async def _keep_producer(self, address: str) -> None:
        key = f"{self._run}-{next(self._numbers)}"
        # The producer lives as long as this future.
        placed = self._client.submit(Producer, key=key, workers=[address], actor=True)
        try:
            if await self._load(address, placed):
                while True:
                    if await self._answers(address, key):
                        self._ready[address] = key
                    else:
                        self._ready.pop(address, None)
                    await asyncio.sleep(2 * POLL_SECONDS)
        finally:
            self._ready.pop(address, None)
            placed.release()

    async def _load(self, address: str, placed: Any) -> bool:
        """A worker that is set up wrongly is left out, since it may have joined a run that is weeks old."""
        self._loading.add(address)
        try:
            async with asyncio.timeout(_LOADING_SECONDS):
                await placed
                await call(self._client, address, placed.key, "load", self._readers)
        except Exception as error:  # Whatever the worker raised.
            cause = cause_of(error)
            self._refusal = f" ({address} could not start: {cause})"
            logging.getLogger("plait").warning("The Dask worker at %s is left out: %s.", address, cause)
            return False
        finally:
            self._loading.discard(address)
        return True

    async def _answers(self, address: str, key: str) -> bool:
        try:
            async with asyncio.timeout(SILENT_SECONDS):
                await call(self._client, address, key, "answer")
        except Forgotten:
            raise
        except (Lost, TimeoutError):
            return False
        return True
