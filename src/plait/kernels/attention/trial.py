"""Checks a kernel's values against plain attention in fp32, and times it.

That is done in a process of its own, since a kernel that faults leaves CUDA unusable in its process.
"""

import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from plait.devices import describe
from plait.kernels.attention.base import Call, Heads, Kernel
from plait.kernels.attention.per_sample import Plain

Passes = Sequence[Sequence[int]]
"""The lengths of the samples in each call."""

TOLERANCES = {torch.bfloat16: 0.04, torch.float32: 1e-3}
# A wide window that is off by one would pass.
_CHECKED_WINDOW = 19
_ROUNDS = 5


class Case(NamedTuple):
    heads: Heads
    dtype: torch.dtype
    checked: Passes
    timed: Passes


class Verdict(NamedTuple):
    error: float = 0.0
    """The largest relative error in any token's output, log-sum-exp or gradients."""
    seconds: float = 0.0
    """The total time of the timed calls, forward and backward."""
    failure: str | None = None
    """Why there are no figures."""

    def fault(self, dtype: torch.dtype) -> str | None:
        is_right = self.error <= TOLERANCES[dtype]
        return self.failure or (None if is_right else f"gives wrong values (an error of {self.error:.2g})")


def try_apart(kernel: Kernel, cases: Sequence[Case], device: torch.device, timeout_s: float) -> list[Verdict]:
    if not cases:
        return []
    with tempfile.TemporaryDirectory(prefix="plait-attention-") as folder:
        results = Path(folder, "verdicts")
        try:
            ended = subprocess.run(
                # -P keeps files in the working directory from shadowing modules.
                [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()", results],
                input=pickle.dumps((kernel, cases, device)),
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                capture_output=True,
                timeout=timeout_s,
            )
            failure = f"ended its process with status {ended.returncode}"
        except subprocess.TimeoutExpired:
            failure = f"did not finish in {timeout_s:.0f} s"
        # It never came to the kernel, as on a GPU that admits only one process.
        if not results.exists():
            return list(try_here(kernel, cases, device))
        found = pickle.loads(results.read_bytes())
    return found + [Verdict(failure=failure)] * (len(cases) - len(found))


def try_here(kernel: Kernel, cases: Sequence[Case], device: torch.device) -> Iterator[Verdict]:
    for case in cases:
        try:
            # This imports what the kernel needs.
            kernel.refusal(case.heads.kind(case.dtype), describe(device))
            yield Verdict(_error(kernel, case, device), _seconds(kernel, case, device))
        except Exception as error:
            words = str(error).strip().partition("\n")[0]
            yield Verdict(failure=f"raises {type(error).__name__}: {words}")


def _inputs(case: Case, lengths: Sequence[int], device: torch.device) -> tuple[list[Tensor], Call]:
    """The output's gradient, and the query, key and value as views of one fused projection."""
    heads, generator = case.heads, torch.Generator(device).manual_seed(0)
    counts = [heads.queries, heads.keys, heads.keys]
    gradient, fused = (
        torch.randn((sum(lengths), count, heads.width), generator=generator, device=device, dtype=case.dtype)
        for count in (heads.queries, sum(counts))
    )
    cu_seqlens = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
    # Not the usual scale, which a kernel would also have if it ignored this.
    call = Call(lengths, cu_seqlens, heads.causal, heads.window, 1.25 * heads.width**-0.5)
    return [gradient, *fused.split_with_sizes(counts, 1)], call


def _both_passes(kernel: Kernel, tensors: Sequence[Tensor], call: Call) -> list[Tensor]:
    """Each result has its tokens first."""
    gradient, query, key, value = tensors
    output, lse = (each.contiguous() for each in kernel.forward(query, key, value, call))
    return [output, lse.T, *kernel.backward(gradient, query, key, value, output, lse, call)]


def _error(kernel: Kernel, case: Case, device: torch.device) -> float:
    errors = []
    for lengths in case.checked:
        tensors, call = _inputs(case, lengths, device)
        call = call._replace(window=call.window and min(call.window, _CHECKED_WINDOW))
        expected = _both_passes(Plain(), [each.float() for each in tensors], call)
        for ours, plain in zip(_both_passes(kernel, tensors, call), expected, strict=True):
            # Errors are per token, or right samples would hide a wrong one. Some tokens' gradients are zero.
            sizes = plain.flatten(1).norm(dim=1)
            errors.append(((ours - plain).flatten(1).norm(dim=1) / (sizes + sizes.mean() + 1e-3)).max())
    # Unlike Python's, this maximum keeps a NaN.
    return torch.stack(errors).max().item()


def _seconds(kernel: Kernel, case: Case, device: torch.device) -> float:
    """Time on the host's clock, since a kernel that launches slowly holds up a step too."""
    calls, rounds = [_inputs(case, lengths, device) for lengths in case.timed], []
    for _ in range(1 + _ROUNDS):
        describe(device).synchronize()
        start = time.perf_counter()
        for tensors, call in calls:
            _both_passes(kernel, tensors, call)
        describe(device).synchronize()
        rounds.append(time.perf_counter() - start)
    return statistics.median(rounds[1:])


def serve() -> None:
    """Run the trials in the subprocess that `try_apart` starts."""
    results, (kernel, cases, device) = Path(sys.argv[1]), pickle.load(sys.stdin.buffer)
    if describe(device).is_gpu:
        torch.cuda.set_device(device)
    torch.ones(1, device=device).item()
    verdicts: list[Verdict] = []
    results.write_bytes(pickle.dumps(verdicts))
    for verdict in try_here(kernel, cases, device):
        verdicts.append(verdict)
        results.write_bytes(pickle.dumps(verdicts))
