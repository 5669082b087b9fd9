"""The benchmark of attention kernels, at its tiny size."""

import sys

import torch

from benchmarks.gpu import attention_kernels
from plait.kernels.attention import table, trial
from plait.kernels.attention.base import Heads
from tests.support.kernels.attention_stand_ins import StandIn


def test_it_prints_a_row_for_each_kernel_and_fails_on_a_wrong_one(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["attention_kernels", "--tiny"])
    monkeypatch.setattr(table, "CONTENDERS", (*table.CONTENDERS, StandIn("flawed", flaw="scale")))
    assert attention_kernels.main() == 1
    lines = capsys.readouterr().out.splitlines()
    cells = [[each.strip() for each in line.split("|")[1:-1]] for line in lines if line.startswith("| ")]
    rows = {(kernel, phase): rest for kernel, phase, *rest in cells}
    assert "16 heads of 80" in lines[1] and "12 heads of 128, 2 for keys" in lines[2]
    for phase in ("vision", "backbone"):
        error, _, rate, remark = rows["cpu", phase]
        assert 0 < float(error) < 0.02 and float(rate) > 0 and not remark
        assert "wrong values" in rows["flawed", phase][3]
        assert all("needs a" in rows[name, phase][3] for name in ("fa2", "fa3", "cudnn", "triton"))


def test_passes_and_flops():
    passes = attention_kernels.in_passes([3, 4, 9, 1, 2], 8)
    assert passes == [[3, 4], [9], [1, 2]]
    case = trial.Case(Heads(2, 1, 8, causal=True), torch.bfloat16, [], passes)
    # Seven products, each of a multiplication and an addition for half of the scores.
    assert attention_kernels.flops_of(case) == 7 * 111 * 2 * 8
