"""Signals, and ranks that torchrun or Slurm start, on one node or two."""

import os
import signal
import sys
from contextlib import ExitStack
from ipaddress import ip_address

import psutil
import pytest

from plait.distributed.launchers import find_rank_info, first_host
from plait.distributed.rendezvous import number_by_node
from plait.recipe import load_recipe
from tests.support.data.servers import closed_port
from tests.support.nodes import TwoNodes
from tests.support.running import Running, prepare, saved_steps
from tests.support.runs import assert_close_history, history, train_here

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses POSIX signals")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
ENDLESS = "train.steps=100000", "train.lr_schedule=constant"


@pytest.fixture
def recipe(tmp_path):
    return prepare(tmp_path, 100)


def listening(processes):
    return {
        each.laddr.ip
        for process in processes
        for each in process.net_connections("inet")
        if each.status == psutil.CONN_LISTEN
    }


def assert_saved_its_last_step(output):
    assert saved_steps(output)[-1] == history(output)[-1]["step"] == len(history(output))


def test_ctrl_c_saves_and_stops_and_a_run_listens_on_loopback_only(recipe):
    with Running.train(recipe, *ENDLESS, "parallel.devices=2", "checkpoint.every=null") as run:
        assert run.until(lambda: "step 1/" in run.said), run.errors
        addresses = listening([run.process, *run.family])
        assert addresses and all(ip_address(each).is_loopback for each in addresses)
        # As a terminal sends it, to the data workers too.
        os.killpg(run.process.pid, signal.SIGINT)
        assert (run.end(), run.errors) == (130, "")
        assert "and stopped. The same command resumes" in run.said
    assert_saved_its_last_step(recipe.parent / "run")


def slurm(rank, nodes, port, node=0):
    names = (
        "PROCID",
        "LOCALID",
        "NODEID",
        "STEP_NUM_TASKS",
        "STEP_NUM_NODES",
        "STEP_NODELIST",
        "JOB_ID",
        "STEP_ID",
    )
    values = rank, rank, node, 2, nodes, "localhost", 7, 0
    found = {f"SLURM_{name}": str(value) for name, value in zip(names, values, strict=True)}
    return found | {"MASTER_PORT": str(port)}


@pytest.mark.slow
def test_tasks_as_srun_starts_them_save_when_all_their_processes_get_sigterm(recipe):
    with closed_port() as port:
        pass
    with ExitStack() as stack:
        tasks = [
            stack.enter_context(Running.train(recipe, *ENDLESS, **slurm(rank, 1, port))) for rank in (0, 1)
        ]
        assert tasks[0].until(lambda: "step 1/" in tasks[0].said), tasks[0].errors
        assert "2 x cpu" in tasks[0].said
        assert listening(each.process for each in tasks) == {"127.0.0.1"}
        for task in tasks:
            os.killpg(task.process.pid, signal.SIGTERM)
        assert [(task.end(), task.errors) for task in tasks] == [(143, "")] * 2
    assert_saved_its_last_step(recipe.parent / "run")


def test_only_a_step_of_several_tasks_is_joined(monkeypatch):
    for name, value in slurm(1, 2, 0).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("MASTER_PORT")
    monkeypatch.setenv("SLURM_STEP_NODELIST", "gpu[07-09,12],spare")
    rank_info = find_rank_info()
    assert (rank_info.rank, rank_info.ranks, rank_info.single_node, rank_info.address[0]) == (
        1,
        2,
        False,
        "gpu07",
    )
    monkeypatch.setenv("SLURM_STEP_ID", "1")
    assert find_rank_info().address != rank_info.address
    monkeypatch.setenv("SLURM_PTY_PORT", "1")
    assert find_rank_info() is None
    monkeypatch.delenv("SLURM_PTY_PORT")
    monkeypatch.delenv("SLURM_STEP_NUM_TASKS")
    assert find_rank_info() is None
    assert [first_host(each) for each in ("a", "a,b[1-2]", "r[1-2]n[03,05]-ib")] == ["a", "a", "r1n03-ib"]


def test_a_nodes_ranks_become_neighbours_and_the_fullest_nodes_come_first():
    assert number_by_node("aabb") == [0, 1, 2, 3]
    assert number_by_node("abab") == [0, 2, 1, 3]
    assert number_by_node("abcbc") == [4, 0, 2, 1, 3]


FAILING = """
import sys
from plait.cli.main import main
from plait.training.loop import Trainer

step = Trainer._step

def failing(trainer, prepared, index, *rest):
    if trainer.world.rank == 1 and index == 2:
        raise ValueError("only " + "here")
    return step(trainer, prepared, index, *rest)

Trainer._step = failing
main()
"""


@pytest.mark.slow
def test_under_torchrun_one_ranks_error_is_shown_once(recipe, tmp_path):
    (tmp_path / "failing.py").write_text(FAILING)
    with Running([*TORCHRUN, "--nproc-per-node=2", tmp_path / "failing.py", "train", recipe]) as run:
        assert run.end() == 1
        assert run.errors.count("plait: ") == run.errors.count("ValueError: only here") == 1, run.errors
        assert "plait: rank 1 failed" in run.errors


@pytest.mark.slow
def test_under_torchrun_a_frozen_rank_is_named_and_the_run_restarts_by_itself(recipe):
    options = "--nproc-per-node=2", "--max-restarts=1", "-m", "plait", "train"
    with Running(
        [*TORCHRUN, *options, recipe, "--restart", "parallel.timeout_s=6", "train.steps=200"]
    ) as run:
        assert run.until(lambda: saved_steps(recipe.parent / "run")), run.errors
        run.ranks[1].suspend()
        assert run.end() == 0, run.errors
        assert run.errors.count("rank 1 does not answer") == run.errors.count("held up by rank 1") == 1
        assert "Resuming" in run.said
    assert [line["step"] for line in history(recipe.parent / "run")] == list(range(1, 201))


@pytest.mark.slow
@pytest.mark.skipif(not TwoNodes.can_be_made(), reason="needs root, and ip from iproute2")
@pytest.mark.parametrize("silently", [False, True])
def test_a_run_goes_on_without_a_lost_node_and_takes_in_a_new_one(recipe, silently):
    keys = "train.steps=600", "train.optimizer=sgd", "checkpoint.every=10", "parallel.timeout_s=10"
    keys += "parallel.strategy=auto", "parallel.layout=null", "parallel.microbatch_tokens=auto"
    output, arguments = recipe.parent / "run", ("1:2", "train", recipe, "--restart", *keys)

    def has_saved_on(devices, times=1):
        assert first.until(lambda: first.said.count(f": {devices} x cpu") >= times, 300), first.errors
        before = saved_steps(output)
        assert first.until(lambda: saved_steps(output) != before), first.errors

    with TwoNodes() as nodes, nodes.torchrun(0, 1, *arguments) as first:
        with nodes.torchrun(1, 1, *arguments):
            has_saved_on(2)
            alone = first.said.count(": 1 x cpu")
            if silently:
                nodes.unplug(1)
        has_saved_on(1, alone + 1)
        assert ("rank 1 does not answer" if silently else "has lost another rank") in first.errors
        with ExitStack() as stack:
            if not silently:
                stack.enter_context(nodes.torchrun(1, 1, *arguments))
                has_saved_on(2, 2)
            assert first.end(600) == 0, first.errors
    train_here(load_recipe(recipe, [*keys, f"output={output}-alone"]))
    assert_close_history(history(output), history(output.with_name("run-alone")))
