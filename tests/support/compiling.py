"""Watches the compiler in the tests' runs."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

from plait.parallel.compiled_blocks import CompiledBlocks


def without_kernels():
    """Traces and partitions as Inductor does, but runs the graphs as they are, which is far quicker."""
    compile_ = torch.compile

    def traced(call, options=None, **how):
        return compile_(call, backend="aot_eager_decomp_partition", **how)

    return mock.patch.object(torch, "compile", traced)


@contextmanager
def every_block_compiled(kernels):
    """Fails unless each part of this rank that ran had blocks compiled, whole, and none that ran eagerly."""
    from torch._dynamo.utils import counters

    from plait.parallel.stage_module import StageModule

    counters.clear()
    with ExitStack() as stack:
        if not kernels:
            stack.enter_context(without_kernels())
        blocks, steps = (
            stack.enter_context(
                mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))
            )
            for owner, name in [(CompiledBlocks, "__call__"), (StageModule, "_call")]
        )
        yield
    used = {call.args[0] for call in blocks.call_args_list}
    assert used, "no block was compiled"
    assert all(call.args[0].compiled in used for call in steps.call_args_list), "a part was not compiled"
    assert not sum(each.eager_calls for each in used), "some blocks ran eagerly"
    assert not counters["graph_break"], list(counters["graph_break"])
