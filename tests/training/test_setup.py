"""What a rank sets up on a GPU, as far as a CPU can follow it."""

import os
import pickle
import random
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from plait.core.program import AllToAll, Forward, Microbatch, Post, SendRecv, Wait
from plait.devices import Description
from plait.distributed import hardware, warmup, watchdog
from plait.distributed.flight_recorder import FlightRecord
from plait.schedule.compiler import compile_all
from plait.schedule.lower.peers import message_peers
from plait.simulator.play import play
from tests.schedule import test_bubbles, test_pipeline
from tests.support import reference
from tests.support.cases import SMALL, Case, ComposedCase, assert_equals_one_process
from tests.support.layouts import FamilyCase, keys_of
from tests.support.ranks import run_recipes

OLD, NEW = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, "expandable_segments:True"),
        ({OLD: ""}, "expandable_segments:True"),
        ({NEW: "max_split_size_mb:64"}, "max_split_size_mb:64,expandable_segments:True"),
        (
            {NEW: "max_split_size_mb:64", OLD: "max_split_size_mb:32,"},
            "max_split_size_mb:32,expandable_segments:True",
        ),
        ({OLD: "expandable_segments:False"}, None),
        ({NEW: "expandable_segments:False"}, None),
        ({NEW: "backend:cudaMallocAsync"}, None),
    ],
)
def test_segments_expand_unless_the_user_has_chosen(given, expected):
    setter = torch._C._accelerator_setAllocatorSettings
    with (
        mock.patch.dict(os.environ, given, clear=True),
        mock.patch.object(torch._C, "_accelerator_setAllocatorSettings", side_effect=setter) as called,
    ):
        hardware.expand_segments()
    setter("expandable_segments:False")
    assert [call.args for call in called.call_args_list] == [(expected,)] * bool(expected)


def test_nccls_defaults_give_way_to_the_users():
    with mock.patch.dict(os.environ, NCCL_MAX_P2P_NCHANNELS="16", clear=True):
        warmup.set_nccl_defaults()
        assert os.environ == {"NCCL_LAUNCH_ORDER_IMPLICIT": "1", "NCCL_MAX_P2P_NCHANNELS": "16"}


@pytest.mark.parametrize(
    ("listed", "allowed", "expected"),
    [
        ("4-7,12,13\n", range(13), [4, 5, 6, 7, 12]),
        ("4-7\n", range(5), None),
        ("\n", range(8), None),
        (None, range(8), None),
    ],
)
def test_a_rank_keeps_to_the_cores_near_its_gpu(tmp_path, monkeypatch, listed, allowed, expected):
    (tmp_path / "0000:1b:00.0").mkdir()
    if listed:
        (tmp_path / "0000:1b:00.0" / "local_cpulist").write_text(listed)
    monkeypatch.setattr(hardware, "_PCI_DEVICES", tmp_path)
    monkeypatch.setattr(Description, "pci_address", "0000:1b:00.0")
    with mock.patch.object(os, "sched_setaffinity", create=True) as bind:
        hardware.bind_to_numa_node(torch.device("cpu"), tuple(allowed), 2)
    assert [call.args for call in bind.call_args_list] == [(0, expected)] * bool(expected)


@pytest.mark.parametrize("plans", [test_pipeline, test_bubbles])
def test_the_pairs_to_warm_are_mutual_and_carry_every_message(plans):
    for seed in range(60):
        rng = random.Random(seed)
        plan = plans.random_plan(rng, 24)
        pairs = {(rank, peer) for rank in range(plan.ranks) for peer in message_peers(plan, rank)}
        assert pairs == {pair[::-1] for pair in pairs}
        program = compile_all(test_pipeline.random_batch(rng, plan), plan)
        posted = (action.transfer for actions in program for action in actions if isinstance(action, Post))
        assert {(each.source, each.target) for each in posted if isinstance(each, SendRecv)} <= pairs


def test_an_exchange_waits_for_its_own_peers_alone():
    def exchange(sends=(), receives=()):
        side = AllToAll(
            "vision", False, *(tuple((peer, (0,)) for peer in each) for each in (sends, receives))
        )
        return [Post(side), Wait(side)]

    work = Forward(Microbatch("backbone", (0,)), keep=False)
    program = [exchange([1]), [work, *exchange([2], [0])], [work, work, *exchange((), [1])], exchange()]
    timeline = play(program, test_pipeline.plain(4), test_pipeline.Fixed(1, 2))
    assert [span.end for (span,) in timeline.moving] == [1, 2, 2, 0]


def test_steps_use_only_what_was_warmed_and_later_stages_get_no_media(tiny, omni, released, tmp_path):
    """Some rows fail to decode, which only a first stage can find."""
    cut = f"{SMALL} parallel.strategy=auto parallel.schedule.stage_split=even"
    apart = f"parallel.strategy=disttrain {keys_of(backbone='dp=1 tp=2', vision='dp=1 pp=2')}"
    both = {"warmed": True, "outlined": True}
    cases = [
        (Case(apart, "bad_rows", conditions=both), tiny),
        (Case("parallel.strategy=orchmllm", "bad_rows", conditions={"warmed": True}), tiny),
        (
            ComposedCase(
                f"{cut} {keys_of(backbone='pp=2', vision='pp=2', audio='pp=2')}",
                "bad_rows",
                {"vision": "siglip2"},
                both,
            ),
            omni,
        ),
        *(
            (
                FamilyCase(f"{cut} {keys_of(backbone='tp=2 pp=2', vision='tp=2 pp=2')}", "seen", name, both),
                released,
            )
            for name in ("qwen2_5_vl", "llava_onevision")
        ),
    ]
    jobs = [
        (case.recipe(models, tmp_path / str(at)), case.conditions) for at, (case, models) in enumerate(cases)
    ]
    run_recipes(4, jobs, tmp_path)
    for recipe, _ in jobs:
        assert_equals_one_process(recipe, reference.train(recipe))


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def watching(monkeypatch):
    """A watchdog with a short time-out, and the event of its ending the run."""
    ended = threading.Event()
    monkeypatch.setattr(watchdog, "_exit_after", lambda _: ended.set())
    dog = watchdog.Watchdog(dist.HashStore(), 0, 1, 0.8, lambda _: None)
    yield dog, ended
    dog.close()


def test_a_stalled_rank_leaves_its_flight_record(watching, tmp_path):
    dog, ended = watching
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        dist.all_reduce(torch.ones(7))
        dog.record = record = FlightRecord(tmp_path / "records", dist.group.WORLD)
        with mock.patch.object(dog, "_end"):
            dog.doing("waits")
            until(record.file.exists)
            dog.doing("goes on", untimed=True)
            until(lambda: not record.file.parent.exists())
        dog.doing("waits")
        until(lambda: ended.is_set() and record.file.exists() and record.file.stat().st_size)
    finally:
        dist.destroy_process_group()
    assert pickle.loads(record.file.read_bytes())["entries"][-1]["input_sizes"] == [[7]]


def test_the_watchdog_is_patient_only_while_the_compiler_works(watching):
    dog, ended = watching

    def slow(graph, _):
        dog.doing("is in a step")
        assert not ended.wait(2)
        return graph

    with dog.untimed_while_compiling():
        torch.compile(lambda x: x + 1, backend=slow)(torch.ones(1))
        assert ended.wait(30)
