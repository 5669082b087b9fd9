"""The Triton kernels without a GPU. Each check runs in a process of its own."""

from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from plait.kernels.attention import trial, triton_programs
from plait.kernels.attention.base import Call, Heads
from plait.kernels.attention.triton_kernel import Triton

HOPPER_SHARED_BYTES = 227 * 1024


def interpret():
    """In fp32, since the interpreter has no bf16 products."""
    for width, lengths in ((80, (1, 130, 0, 64)), (72, (5, 70)), (24, (9,)), (128, (66,))):
        case = trial.Case(Heads(2, 2, width, causal=False), torch.float32, [lengths], [])
        (verdict,) = trial.try_here(Triton(), [case], torch.device("cpu"))
        assert not verdict.failure and verdict.error < 1e-5, (width, verdict)


class _Compiling:
    """Takes a kernel's launch, and compiles it as Triton would for those arguments."""

    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *arguments, num_warps, num_stages, **named):
        values = dict(zip(self.kernel.arg_names, arguments, strict=False)) | named
        pointers = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int32: "*i32"}
        signature, constants, aligned = {}, {}, {}
        for place, parameter in enumerate(self.kernel.params):
            name, value = parameter.name, values[parameter.name]
            if parameter.is_constexpr:
                signature[name], constants[name] = "constexpr", value
            else:
                signature[name] = pointers[value.dtype] if torch.is_tensor(value) else "i32"
                if torch.is_tensor(value) or (value % 16 == 0 and not parameter.do_not_specialize):
                    aligned[place,] = [["tt.divisibility", 16]]
        source = triton.compiler.ASTSource(self.kernel, signature, constants, aligned)
        options = {"num_warps": num_warps, "num_stages": num_stages}
        compiled = triton.compile(source, GPUTarget("cuda", 90, 32), options)
        ptx = compiled.asm["ptx"]
        assert "wgmma.mma_async" in ptx and "mma.sync" not in ptx
        assert compiled.metadata.shared <= HOPPER_SHARED_BYTES


def compile_for_hopper():
    query, key, value = torch.zeros(4, 48, 80, dtype=torch.bfloat16).chunk(3, 1)
    call = Call([4], torch.tensor([0, 4], dtype=torch.int32), False, None, 0.1)
    kernels = {name: _Compiling(getattr(triton_programs, name)) for name in ("_forward", "_queries", "_keys")}
    with mock.patch.multiple(triton_programs, **kernels):
        output, lse = Triton().forward(query, key, value, call)
        Triton().backward(output, query, key, value, output, lse, call)
