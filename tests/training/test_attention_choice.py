"""Which attention kernel a run gets, with stand-ins for the GPU and its kernels."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from plait.core.errors import PlaitError
from plait.families import check_family
from plait.kernels.attention import operators, table, trial
from plait.kernels.attention.base import NOT_INSTALLED, Heads
from plait.models.registry import open_model
from plait.recipe import ModelSettings, load_recipe
from plait.training import attention_choice
from plait.training.attention_choice import choose_attention, heads_by_phase
from tests.support.kernels.attention_stand_ins import Hopper, StandIn, on_hopper
from tests.support.models.families import FAMILIES

CPU = torch.device("cpu")
ENCODER, DECODER = Heads(2, 2, 24, causal=False), Heads(4, 2, 8, causal=True)
SECONDS = {"fa2": 1.0, "fa3": 0.5, "cudnn": 0.7, "triton": 0.6, "efficient": 2.0}


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Its kernels' values are really checked, and their times are given."""

    def try_here(kernel, cases, device, timeout_s):
        state.tried += [kernel.name] * bool(cases)
        found = trial.try_here(kernel, cases, device)
        return [each._replace(seconds=state.seconds[kernel.name]) for each in found]

    def choose(asked="auto", other_rank=None, **flaws):
        kernels = [StandIn(name, **flaws.get(name, {})) for name in ("fa2", "fa3", "cudnn", "triton")]
        kernels[3].refuses = kernels[3].refuses or "causal"
        monkeypatch.setattr(table, "CONTENDERS", kernels)
        world = SimpleNamespace(
            device=CPU,
            watchdog=mock.Mock(),
            from_rank0=lambda call: call(),
            gather_nonempty=lambda own: list(filter(None, [own, other_rank])),
        )
        given = {"model": {"pretrained": "some/model"}, "data": {"path": "rows.jsonl"}, "output": "run"}
        recipe = load_recipe(given, [f"parallel.attention={asked}", "train.precision=bf16"])
        state.tried.clear()
        return choose_attention(recipe, None, world, lambda event: setattr(state, "said", event.lines))

    state = SimpleNamespace(choose=choose, tried=[], seconds=dict(SECONDS), said=None)
    monkeypatch.setenv("PLAIT_CACHE", str(tmp_path))
    monkeypatch.setattr(trial, "try_apart", try_here)
    monkeypatch.setattr(attention_choice, "CHECKED", ((1, 5, 30),))
    monkeypatch.setattr(attention_choice, "TIMED", dict.fromkeys((False, True), ()))
    monkeypatch.setattr(
        attention_choice, "heads_by_phase", lambda *_: {"vision": [ENCODER], "backbone": [DECODER]}
    )
    with on_hopper():
        yield state


def test_the_quickest_is_chosen_used_and_said(machine):
    assert machine.choose() == {"vision": "fa3", "backbone": "fa3"}
    assert table.kernel_for(DECODER.kind(torch.bfloat16), CPU).name == "fa3"
    assert machine.said[1:] == [
        "Attention in the backbone phase, heads of 8: fa3 (fa2 1000.0 ms; fa3 500.0 ms; cudnn 700.0 ms)"
    ]


def test_each_kind_gets_its_own_and_a_missing_fa3_is_said_once(machine):
    assert machine.choose(fa3={"refuses": NOT_INSTALLED}) == {"vision": "triton", "backbone": "cudnn"}
    assert sum("FlashAttention-3 is not installed" in line for line in machine.said) == 1


def test_a_narrow_lead_does_not_unseat_fa2(machine):
    machine.seconds |= dict.fromkeys(("fa3", "cudnn", "triton"), 0.97)
    assert set(machine.choose().values()) == {"fa2"}


def test_a_kernel_that_raises_or_is_wrong_is_never_chosen(machine):
    chosen = machine.choose(fa3={"flaw": "raises"}, cudnn={"flaw": "nan"}, triton={"flaw": "scale"})
    assert set(chosen.values()) == {"fa2"}
    assert all(words in machine.said[0] for words in ("fa3 raises RuntimeError", "triton gives wrong values"))


def test_when_all_fail_plain_attention_is_left(machine):
    chosen = machine.choose(**{name: {"flaw": "scale"} for name in SECONDS})
    assert set(chosen.values()) == {"plain"} and machine.tried[-1] == "efficient"


def test_what_another_rank_lacks_none_uses(machine):
    lacking = {("fa3", heads): NOT_INSTALLED for heads in (ENCODER, DECODER)}
    assert machine.choose(other_rank=lacking) == {"vision": "triton", "backbone": "cudnn"}


def test_verdicts_are_kept_by_device_and_version_but_failures_are_not(machine, monkeypatch, tmp_path):
    flaws = {"fa3": {"flaw": "raises"}, "cudnn": {"flaw": "nan"}}
    first = machine.choose(**flaws)
    assert machine.choose(**flaws) == first and machine.tried == ["fa3"]
    for owner, name in ((Hopper, "name"), (torch, "__version__")):
        monkeypatch.setattr(owner, name, "another")
        assert machine.choose(**flaws) == first and len(machine.tried) == 4
    for file in (tmp_path / "attention").iterdir():
        file.write_text("[0.0, ")
    assert machine.choose(**flaws) == first and len(machine.tried) == 4


def test_a_cache_that_cannot_be_written_costs_only_time(machine, tmp_path):
    (tmp_path / "attention").touch()
    assert machine.choose()["vision"] == "fa3"


def test_a_named_kernel_is_used_where_it_can_be_and_fa2_elsewhere(machine):
    machine.seconds["triton"] = 9.0
    assert machine.choose("triton") == {"vision": "triton", "backbone": "fa2"}
    assert set(machine.choose("fa2").values()) == {"fa2"} and "fa3" not in machine.tried


@pytest.mark.parametrize(
    ("flaw", "words"),
    [
        ({"refuses": NOT_INSTALLED}, "is not installed"),
        ({"flaw": "scale"}, "gives wrong values"),
        ({"flaw": "raises"}, "raises RuntimeError"),
    ],
)
def test_a_named_kernel_that_is_missing_or_wrong_is_an_error(machine, flaw, words):
    with pytest.raises(
        PlaitError, match=f"parallel.attention is fa3, but that kernel {words}.*set it to auto"
    ):
        machine.choose("fa3", fa3=flaw)


def test_a_cpu_has_nothing_to_choose(machine, monkeypatch):
    monkeypatch.setattr(Hopper, "is_gpu", False)
    assert machine.choose() == {} and machine.said is None
    with pytest.raises(PlaitError, match="fa3, which needs a GPU"):
        machine.choose("fa3")


@pytest.mark.parametrize("name", FAMILIES)
def test_the_kinds_found_beforehand_are_those_that_run(released, monkeypatch, name):
    def note(kind, device):
        ran.add(kind)
        return table.kernel_for(kind, device)

    ran, found = set(), heads_by_phase(open_model(ModelSettings(str(released / name))), ())
    monkeypatch.setattr(operators, "kernel_for", note)
    check_family(released / name)
    assert ran == {heads.kind(torch.float32) for each in found.values() for heads in each}
