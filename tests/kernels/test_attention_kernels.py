"""A GPU's attention kernels, as far as a CPU can tell: what each wrapper hands to its operator."""

import os
import subprocess
import sys

import pytest
import torch

from plait.kernels.attention import base, table, trial
from plait.kernels.attention.base import Heads
from plait.kernels.attention.cudnn import Cudnn, padded_length
from plait.kernels.attention.flash import Flash2, Flash3
from plait.kernels.attention.per_sample import CpuFlash, Efficient
from plait.kernels.attention.triton_kernel import Triton
from plait.training.attention_choice import CHECKED
from tests.kernels.test_attention import CPU, PACKINGS, packed, packing_of, with_gradient
from tests.support.kernels.attention import attend, fused_inputs, seen
from tests.support.kernels.attention_stand_ins import Hopper, StandIn, gpu_operators

ENCODER, DECODER = Heads(2, 2, 80, causal=False), Heads(4, 2, 16, causal=True, window=4096)


@pytest.fixture
def plans(monkeypatch):
    monkeypatch.setattr(Cudnn, "LEAST_MEAN_LENGTH", 6)
    with gpu_operators() as plans:
        yield plans


@pytest.mark.parametrize(
    ("kernel", "causal", "window"),
    [
        (kernel, causal, window)
        for kernel in (Flash2, Flash3, Cudnn, Efficient)
        for causal, window in ((True, None), (True, 4), (False, None))
        if not (window and kernel is Cudnn)
    ],
)
def test_each_wrapper_keeps_to_its_operators_contract(monkeypatch, plans, kernel, causal, window):
    monkeypatch.setattr(table, "_built_in", lambda *_: kernel())
    for lengths, spans in PACKINGS:
        spans = spans if causal else []
        fused, inputs = fused_inputs(sum(lengths), 6, 2, 8)
        found = packed(inputs, packing_of(lengths, spans, causal), sliding_window=window)
        expected, _ = attend(*inputs, seen(lengths, causal, window, spans), 0.3)
        torch.testing.assert_close(with_gradient(found, fused), with_gradient(expected, fused))
    assert bool(plans) == (kernel is Cudnn)


@pytest.mark.parametrize("kernel", [Flash2, Flash3])
def test_flash_attention_gets_a_fused_products_views_uncopied(monkeypatch, kernel):
    def note(query, key, value, call):
        given.extend(each.data_ptr() for each in (query, key, value))
        return forward(query, key, value, call)

    given, chosen, (_, inputs) = [], kernel(), fused_inputs(9, 4, 2, 8)
    forward, chosen.forward = chosen.forward, note
    monkeypatch.setattr(table, "_built_in", lambda *_: chosen)
    with gpu_operators():
        packed(inputs, packing_of([4, 5]))
    assert given == [each.data_ptr() for each in inputs]


def test_flash_attentions_backward_pass_finds_the_masks_of_its_forward_pass(monkeypatch, plans):
    monkeypatch.setattr(table, "_built_in", lambda *_: Flash2())
    _, (query, key, value) = fused_inputs(12, 2, 2, 8)
    output = packed((query, key, value), packing_of([5, 7], [(6, 11)]), dropout=0.5)
    state, gradient = torch.get_rng_state(), output.detach().cos()
    (of_value,) = torch.autograd.grad(output, value, gradient)
    # The output is linear in the values, whatever the masks.
    torch.testing.assert_close((of_value * value).sum(), (gradient * output).sum())
    assert state.equal(torch.get_rng_state())


def test_cudnn_needs_no_plan_for_new_neighbours_or_a_length_near_an_old_one(monkeypatch, plans):
    monkeypatch.setattr(table, "_built_in", lambda *_: Cudnn())
    for lengths in ([100, 130], [200, 90, 128], [255], [17]):
        fused, inputs = fused_inputs(sum(lengths), 2, 2, 8)
        with_gradient(packed(inputs, packing_of(lengths, causal=False)), fused)
    assert len(plans) == 4
    lengths = range(1025, 16385)
    assert len(set(map(padded_length, lengths))) == 32
    assert all(1 <= padded_length(each) / each <= 1.125 for each in lengths)


def test_what_each_kernel_refuses(monkeypatch):
    def takers(heads, dtype=torch.bfloat16, capability=(9, 0)):
        monkeypatch.setattr(Hopper, "capability", capability)
        kernels = Flash2(), Flash3(), Cudnn(), Efficient()
        return [each.name for each in kernels if not each.refusal(heads.kind(dtype), Hopper(CPU))]

    assert "encoder" in Triton().refusal(DECODER.kind(torch.bfloat16), Hopper(CPU))
    monkeypatch.setattr(Flash3, "MODULE", "json")
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    monkeypatch.setattr(torch.backends.cudnn, "is_available", lambda: True)
    assert takers(ENCODER) == ["fa2", "fa3", "cudnn", "efficient"]
    assert takers(DECODER) == takers(ENCODER._replace(width=256)) == ["fa2", "fa3", "efficient"]
    assert takers(ENCODER, capability=(10, 0)) == ["fa2", "cudnn", "efficient"]
    assert takers(ENCODER, capability=(8, 0)) == ["fa2", "efficient"]
    assert takers(ENCODER._replace(dropout=True)) == ["fa2"]
    assert takers(ENCODER, torch.float32) == takers(ENCODER, torch.float32, (7, 0)) == ["efficient"]
    assert takers(ENCODER._replace(width=20)) == takers(ENCODER, capability=(7, 0)) == []


def test_a_broken_installation_is_not_called_missing(monkeypatch, tmp_path):
    (tmp_path / "broken_flash.py").write_text("import broken_flash_c")
    monkeypatch.syspath_prepend(tmp_path)
    assert base.import_fault("no_such_flash") == base.NOT_INSTALLED
    assert "cannot be imported (No module named 'broken_flash_c')" in base.import_fault("broken_flash")


def case_of(heads, checked=((1, 5, 130, 64),)):
    return trial.Case(heads, torch.bfloat16, checked, ((8,),))


@pytest.mark.parametrize("heads", [ENCODER, DECODER])
def test_a_right_bf16_kernel_passes_with_room(heads):
    (verdict,) = trial.try_here(CpuFlash(), [case_of(heads, CHECKED)], CPU)
    assert 0 < verdict.error < trial.TOLERANCES[torch.bfloat16] / 2 and verdict.seconds > 0


@pytest.mark.parametrize("flaw", ["window", "scale", "base two", "one token", "nan", "raises"])
def test_a_flawed_kernel_fails(flaw):
    (verdict,) = trial.try_here(StandIn("flawed", flaw=flaw), [case_of(DECODER)], CPU)
    expected = (
        "raises RuntimeError: no kernel image is available" if flaw == "raises" else "gives wrong values"
    )
    assert verdict.fault(torch.bfloat16).startswith(expected)


def test_a_kernel_that_crashes_takes_only_its_own_process_with_it():
    cases = [case_of(ENCODER), case_of(DECODER)]
    verdicts = trial.try_apart(StandIn("crashing", flaw="crashes"), cases, CPU, 200)
    assert [each.fault(torch.bfloat16) for each in verdicts] == [None, "ended its process with status 139"]


def test_a_trial_imports_nothing_from_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "statistics.py").write_text("open('imported', 'w').close()")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each])
    (verdict,) = trial.try_apart(CpuFlash(), [case_of(ENCODER)], CPU, 200)
    assert not verdict.fault(torch.bfloat16) and not (tmp_path / "imported").exists()


def test_without_a_process_of_its_own_a_kernel_is_still_tried(monkeypatch):
    monkeypatch.setattr(sys, "executable", "false")
    (verdict,) = trial.try_apart(CpuFlash(), [case_of(ENCODER)], CPU, 200)
    assert verdict.error > 0 and not verdict.fault(torch.bfloat16)


def run_with_triton(check, **environment):
    """Triton reads TRITON_INTERPRET when a kernel is defined."""
    pytest.importorskip("triton")
    environment |= {"PYTHONPATH": os.pathsep.join(sys.path)}
    program = f"from tests.support.kernels.triton_checks import {check}; {check}()"
    subprocess.run([sys.executable, "-c", program], env=os.environ | environment, check=True)


def test_the_triton_kernels_are_right_in_the_interpreter():
    run_with_triton("interpret", TRITON_INTERPRET="1")


@pytest.mark.slow
def test_the_triton_kernels_compile_to_hoppers_matrix_instructions(tmp_path):
    run_with_triton("compile_for_hopper", TRITON_CACHE_DIR=str(tmp_path))
