"""A rank's calls to the producers on a Dask cluster, which go straight there and survive a worker's loss."""

import asyncio
import hashlib
import logging
import pickle
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from distributed import Client

from plait.core.errors import PlaitError, cause_of
from plait.data.samples import SampleReader
from plait.loader.dask.actor import Lost
from plait.loader.dask.live_workers import (
    POLL_SECONDS,
    SILENT_SECONDS,
    Follower,
    Leader,
    LiveActors,
    NoProducers,
    call,
)

T = TypeVar("T")

# One is being worked on while the next travels.
_CALLS_PER_WORKER = 2
_MOST_WORKERS_LOST_TO_A_CALL = 6
# Of all ranks together, so that many ask no more than a few.
_POLLS_PER_SECOND = 200
_CLOSING_SECONDS = 5.0
_UNREACHED = "cannot be reached ({}). Check the address, and for tls:// the certificates in Dask's settings"
_SCHEDULER_LOST = "has lost its scheduler ({}). Start it, and the run, again"
_NO_WORKERS = "{}. Start workers with `dask worker`, where plait and the data are as they are here"


class Producers:
    """All but its public methods run in the event loop of its own thread."""

    def __init__(
        self, address: str, run: str, rank: int, ranks: int, readers: Sequence[SampleReader]
    ) -> None:
        """All ranks give the same `run`. Returns once a producer is ready."""
        # It prints a traceback if the scheduler is the first to hang up, even when a run ends well.
        logging.getLogger("distributed.batched").setLevel(logging.WARNING)
        self._address, self._rank = address, rank
        self._poll_seconds = max(POLL_SECONDS, ranks / _POLLS_PER_SECOND) if rank else POLL_SECONDS
        self._live_actors: LiveActors = {}
        self._hosts: dict[str, list[str]] = {}
        self._under_way: dict[asyncio.Task[Any], str] = {}
        self._turns = WeakValueDictionary[str | None, asyncio.Lock]()
        self._failure: PlaitError | None = None
        self._changed, self._closing = asyncio.Condition(), asyncio.Event()
        pickled, begun = pickle.dumps(readers) if rank == 0 else b"", Future[asyncio.AbstractEventLoop]()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._live(run, pickled, begun)), name="plait-dask", daemon=True
        )
        self._thread.start()
        self._loop = begun.result()
        try:
            self._start(self._any_ready()).result()
        except BaseException:
            self.close()
            raise

    def __len__(self) -> int:
        return len(self._live_actors)

    def submit(self, task: Callable[[Sequence[SampleReader]], T], shard: str | None) -> Future[T]:
        """Tasks that read one shard go to one machine, so that only it fetches the shard."""
        return self._start(self._run(pickle.dumps(task), shard))

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join(_CLOSING_SECONDS)

    def _start(self, work: Coroutine[None, None, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def _live(self, run: str, readers: bytes, begun: Future[asyncio.AbstractEventLoop]) -> None:
        begun.set_result(asyncio.get_running_loop())
        watching = asyncio.create_task(self._watch(run, readers))
        await self._closing.wait()
        watching.cancel()
        await asyncio.wait([watching])

    async def _watch(self, run: str, readers: bytes) -> None:
        problem = _UNREACHED
        async with AsyncExitStack() as stack:
            try:
                client = Client(
                    self._address, asynchronous=True, set_as_default=False, timeout=SILENT_SECONDS
                )
                stack.push_async_callback(client.close)
                self._client, problem = await client, _SCHEDULER_LOST
                source = Leader(client, run, readers) if self._rank == 0 else Follower(client, run)
                stack.callback(source.leave)
                while True:
                    async with asyncio.timeout(2 * SILENT_SECONDS):
                        await self._follow(await source.live_actors())
                    await asyncio.sleep(self._poll_seconds)
            except Exception as error:  # Dask raises many types for a bad address or certificate.
                problem = _NO_WORKERS if isinstance(error, NoProducers) else problem
                told = problem.format(cause_of(error))
                self._failure = PlaitError(f"data.scheduler: the Dask cluster at {self._address} {told}.")
                await self._follow({})

    async def _follow(self, live_actors: LiveActors) -> None:
        hosts, addresses = defaultdict(list), sorted(live_actors)
        # Each rank starts at another worker, or all would crowd the first.
        first = self._rank % max(1, len(addresses))
        for address in addresses[first:] + addresses[:first]:
            hosts[address.rpartition(":")[0]].append(address)
        self._live_actors, self._hosts = live_actors, hosts
        for task, address in self._under_way.items():
            if address not in live_actors:
                task.cancel()
        async with self._changed:
            self._changed.notify_all()

    async def _any_ready(self) -> None:
        async with self._changed:
            await self._changed.wait_for(lambda: self._free(None))

    async def _run(self, task: bytes, shard: str | None) -> Any:
        # Only a shard's first call looks for a worker, or each answer would wake every call that waits.
        turn = self._turns.setdefault(shard, asyncio.Lock())
        for losses in range(_MOST_WORKERS_LOST_TO_A_CALL):
            async with turn, self._changed:
                address = await self._changed.wait_for(lambda: self._free(shard))
                sent = asyncio.create_task(
                    call(self._client, address, self._live_actors[address], "run", task)
                )
                self._under_way[sent] = address
            await asyncio.wait([sent])
            del self._under_way[sent]
            is_lost = sent.cancelled() or isinstance(sent.exception(), Lost)
            # A worker that failed is left alone until the live actors are listed again.
            await self._follow(
                {at: key for at, key in self._live_actors.items() if not (is_lost and at == address)}
            )
            if not is_lost:
                return pickle.loads(sent.result())
            # A machine's workers die together. Wait until they are unlisted, or each would be tried.
            await asyncio.sleep(losses * self._poll_seconds)
        raise PlaitError(
            f"data.scheduler: {_MOST_WORKERS_LOST_TO_A_CALL} Dask workers in turn died or were out of reach "
            f"over the same rows, the last at {address}. Check their logs, memory limit and ports."
        )

    def _free(self, shard: str | None) -> str:
        """The least busy worker that may take a call, or else nothing."""
        if self._failure:
            raise self._failure
        hosts = list(self._hosts)
        if shard and hosts:
            # When a machine comes or goes, only its own share of the shards moves.
            hosts = [max(hosts, key=lambda host: hashlib.blake2b(ascii((host, shard)).encode()).digest())]
        busy = Counter(self._under_way.values())
        address = min(
            (each for host in hosts for each in self._hosts[host]), key=busy.__getitem__, default=""
        )
        return address if busy[address] < _CALLS_PER_WORKER else ""
