"""Calls to a real Dask cluster: where they go, and what a worker's loss or a wrong setting does."""

import asyncio
import logging
import os
import signal
import time
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
from distributed.core import CommClosedError, Status

from plait.core.errors import PlaitError
from plait.loader.dask import client as cluster
from plait.loader.dask import live_workers
from tests.data.saving import as_jsonl, save
from tests.support.data import remote_tasks as tasks
from tests.support.data.opening import open_path
from tests.support.data.servers import DaskCluster, closed_port, wait_until


@pytest.fixture(autouse=True)
def short_patience(monkeypatch):
    monkeypatch.setattr(live_workers, "EMPTY_SECONDS", 6)
    for module in (live_workers, cluster):
        monkeypatch.setattr(module, "SILENT_SECONDS", 3)


@pytest.fixture
def dask(tmp_path):
    with DaskCluster(tmp_path) as started:
        yield started


@pytest.fixture
def connect(request):
    def connected(address, rank=0, readers=()):
        producers = cluster.Producers(address, "run", rank, 2, readers)
        request.addfinalizer(producers.close)
        return producers

    return connected


def with_workers(dask, *hosts):
    from distributed import Client

    workers = [dask.add_worker(host) for host in hosts]
    with Client(dask.address) as client:
        wait_until(lambda: len(client.nthreads()) == len(hosts))
    return workers


def pids(producers, count=12, shard=None, seconds=0.05):
    futures = [producers.submit(partial(tasks.pid_after, seconds), shard) for _ in range(count)]
    return {future.result(60) for future in futures}


def test_all_ranks_reach_all_workers_and_the_scheduler_runs_one_task_for_each(dask, connect):
    everyone = {worker.pid for worker in with_workers(dask, "127.0.0.1", "127.0.0.2")}
    ranks = [connect(dask.address, rank) for rank in (0, 1)]
    wait_until(lambda: all(len(producers) == 2 for producers in ranks))
    assert [pids(producers, 200, seconds=0) for producers in ranks] == [everyone, everyone]
    assert dask.tasks_run() == 2

    homes = [[pids(producers, 4, f"s3://set/{at}.tar", 0) for at in range(12)] for producers in ranks]
    assert homes[0] == homes[1]
    assert {len(home) for home in homes[0]} == {1}
    assert set.union(*homes[0]) == everyone
    with pytest.raises(PlaitError, match="as it was raised"):
        ranks[1].submit(tasks.fail, None).result()
    with pytest.raises(OSError, match="no room"):
        ranks[1].submit(tasks.run_out_of_room, None).result()


@pytest.mark.slow
def test_a_scheduler_that_hangs_up_first_leaves_no_traceback(dask, connect, caplog, monkeypatch):
    with_workers(dask, "127.0.0.1")
    monkeypatch.setattr(logging.getLogger("distributed"), "propagate", True)
    stream = connect(dask.address)._client.scheduler_comm
    stream.comm.write = mock.AsyncMock(side_effect=CommClosedError)
    wait_until(stream.stopped.is_set)
    assert not [record for record in caplog.records if record.exc_info]


@pytest.mark.slow
def test_waiting_calls_cost_the_rank_no_more_for_being_many(dask, connect):
    (worker,) = with_workers(dask, "127.0.0.1")
    producers = connect(dask.address)
    with mock.patch.object(producers, "_free", wraps=producers._free) as looks:
        assert pids(producers, 200, seconds=0) == {worker.pid}
    assert looks.call_count < 5 * 200


@pytest.mark.slow
def test_a_worker_that_restarts_unnoticed_at_its_address_is_loaded_again(dask, connect, tmp_path):
    from distributed import Client

    with_workers(dask, "127.0.0.1")
    readers = [SimpleNamespace(dataset=open_path(save(tmp_path, {"rows.jsonl": as_jsonl([{"text": "A"}])})))]
    ranks = [connect(dask.address, rank, readers) for rank in (0, 1)]

    def without_actors(dask_worker):
        dask_worker.state.actors.clear()

    def with_new_actors(dask_worker):
        actors = dask_worker.state.actors
        actors.update({key: type(actor)() for key, actor in actors.items()})

    with Client(dask.address) as client:
        for restart in (without_actors, with_new_actors):
            client.run(restart)
            assert [producers.submit(tasks.count_readers, None).result(60) for producers in ranks] == [1, 1]


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.slow
def test_a_lost_workers_calls_go_to_the_others_and_a_new_one_is_used(dask, connect, fate):
    lost, kept = with_workers(dask, "127.0.0.1", "127.0.0.1")
    ranks = [connect(dask.address, rank) for rank in (0, 1)]
    wait_until(lambda: all(len(producers) == 2 for producers in ranks))
    futures = [producers.submit(partial(tasks.pid_after, 0.3), None) for producers in ranks * 4]
    time.sleep(0.1)
    os.kill(lost.pid, fate)
    assert kept.pid in {future.result(60) for future in futures}
    new = dask.add_worker()
    wait_until(lambda: pids(ranks[1]) == {kept.pid, new.pid})


@pytest.mark.parametrize(("victim", "message"), [(1, "no usable worker"), (0, "data.scheduler")])
@pytest.mark.slow
def test_losing_every_worker_or_the_scheduler_fails_each_ranks_calls(dask, connect, victim, message):
    with_workers(dask, "127.0.0.1")
    ranks = [connect(dask.address, rank) for rank in (0, 1)]
    dask.started[victim].kill()
    for producers in ranks:
        with pytest.raises(PlaitError, match=message):
            wait_until(partial(lambda each: not pids(each), producers))


@pytest.mark.slow
def test_a_call_that_kills_its_workers_is_given_up(dask, connect, monkeypatch):
    monkeypatch.setattr(cluster, "_MOST_WORKERS_LOST_TO_A_CALL", 2)
    with_workers(dask, "127.0.0.1", "127.0.0.1")
    with pytest.raises(PlaitError, match="2 Dask workers in turn died"):
        connect(dask.address).submit(tasks.die, None).result(60)


@pytest.mark.slow
def test_a_worker_that_lacks_the_data_is_left_out(dask, connect, tmp_path):
    with_workers(dask, "127.0.0.1")
    file = save(tmp_path, {"rows.jsonl": as_jsonl([{"text": "A goat."}])})
    readers = [SimpleNamespace(dataset=open_path(file))]
    file.unlink()
    with pytest.raises(PlaitError, match=r"could not start: .*rows.jsonl does not exist there"):
        connect(dask.address, readers=readers)


@pytest.mark.parametrize(
    "form", ["tcp://127.0.0.1:{}", "tls://127.0.0.1:{}", "what://127.0.0.1:{}", "127.0.0.1:{}x"]
)
def test_a_wrong_address_is_named(connect, form):
    with closed_port() as port, pytest.raises(PlaitError, match=f"{form.format(port)} cannot be reached"):
        connect(form.format(port))


@pytest.mark.parametrize(
    ("status", "raised"), [(Status.closed, live_workers.Lost), (Status.running, RuntimeError)]
)
def test_a_call_through_a_closed_client_counts_as_lost(status, raised):
    rpc = mock.Mock(status=status, side_effect=RuntimeError("ConnectionPool is closed"))
    with pytest.raises(raised):
        asyncio.run(live_workers.call(SimpleNamespace(rpc=rpc), "tcp://worker", "key", "answer"))
