"""Runs a stage of a part: its stem or the rows from the stage before, some blocks, and perhaps its head."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from plait.core.phases import Recomputation
from plait.models.inputs import Activations, Inputs
from plait.models.interface import Part
from plait.models.sublayers import find_sublayers
from plait.parallel.compiled_blocks import CompiledBlocks
from plait.parallel.fsdp import HEAD, STEM, ShardedPart, Step, UnitStep
from plait.parallel.overlap import BlockHooks
from plait.parallel.slices import PausableAttention, first_half, second_half
from plait.parallel.tensor.group import TensorParallelGroup
from plait.parallel.tensor.layers import TensorParallelContext
from plait.parallel.tensor.operators import MATMULS, all_gather
from plait.parallel.zero1 import STEM_PLACE

_ATEN_MATMULS = torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.convolution.default
_KEEPING_MATMULS = partial(create_selective_checkpoint_contexts, [*_ATEN_MATMULS, *MATMULS])


def _selectively(function: Callable[..., Tensor], /, *arguments: Any, **options: Any) -> Tensor:
    return checkpoint(function, *arguments, use_reentrant=False, context_fn=_KEEPING_MATMULS, **options)


_RECOMPUTING: dict[str, Callable[..., Tensor]] = {
    "none": operator.call,
    "selective": _selectively,
    "full": partial(checkpoint, use_reentrant=False),
}


@dataclass
class StageModule:
    """Every TP rank runs the whole stem and head, and sends only its own tokens to the next stage."""

    part: Part
    tp_context: TensorParallelContext = field(
        default_factory=lambda: TensorParallelContext(TensorParallelGroup())
    )
    sequence_parallel: bool = False
    recompute: Recomputation = "none"
    width: int = 0
    """The hidden size. What the previous stage sends is wider if it has deepstack features."""
    sharded: ShardedPart | None = None
    compiled: CompiledBlocks | None = None
    block_hooks: BlockHooks = field(default_factory=BlockHooks)
    pausable: dict[nn.Module, PausableAttention] = field(default_factory=dict)

    def __call__(
        self, inputs: Inputs, blocks: slice, finish: Callable[[Tensor], Activations] = Activations
    ) -> Activations:
        """Runs these blocks, with the stem if the slice has no start, and the head if it has no stop.

        `finish` takes the head's output while the head's weights are still gathered.
        """
        steps, state = self._steps(inputs, blocks, finish), Activations(inputs.features)
        if self.sharded:
            return self.sharded.run(steps, state)
        for _, step in steps:
            state = step(state)
        return state

    def wrap_inner_layers(self) -> None:
        for layer in self.part.inner_layers:
            layer.forward = partial(self._call, type(layer).forward, layer)

    def allow_slices(self) -> None:
        for block in self.part.blocks:
            name = find_sublayers(block)[0].entry
            self.pausable[block] = PausableAttention(block.get_submodule(name))
            block.set_submodule(name, self.pausable[block])

    def slices(self, inputs: Inputs, blocks: slice) -> list[list[Step]]:
        """The steps of each of a stage's slices. The first also has the stem, and the last the head."""
        (_, opening), *_, (_, closing) = self._steps(inputs, blocks)
        slices: list[list[Step]] = [
            [partial(half, number, block)]
            for number, block in self._numbered(blocks)
            for half in (self._attention, self._rest)
        ]
        slices[0].insert(0, opening)
        slices[-1].append(closing)
        return slices

    def run_dummy(self, blocks: slice, no_features: Tensor) -> Tensor:
        """A pass without work, which only takes part in the other replicas' collectives."""
        assert self.sharded
        steps = [(key, lambda state: state) for key, _ in self._steps(Inputs(lengths=()), blocks)]
        return self.sharded.run(steps, Activations(no_features)).hidden

    def _steps(
        self, inputs: Inputs, blocks: slice, finish: Callable[[Tensor], Activations] = Activations
    ) -> list[UnitStep]:
        def head(state: Activations) -> Activations:
            self.block_hooks.come_to(len(self.part.blocks), state.hidden)
            if shape := state.full_shape:
                ranks, tokens = self.tp_context.group, shape[:-1].numel()
                state = state.map(lambda own: all_gather(own.squeeze(0), ranks, tokens).view(shape))
            return finish(self.part.head(inputs, state))

        return [
            (None, lambda _: self._resume(inputs)) if blocks.start else (STEM, lambda _: self._stem(inputs)),
            *((block, partial(self._block, number, block)) for number, block in self._numbered(blocks)),
            (HEAD, head) if blocks.stop is None else (None, self._hand_on),
        ]

    def _numbered(self, blocks: slice) -> list[tuple[int, nn.Module]]:
        return list(enumerate(self.part.blocks))[blocks]

    def _stem(self, inputs: Inputs) -> Activations:
        self.block_hooks.come_to(STEM_PLACE)
        state = self.part.stem(inputs)
        if not self.sequence_parallel:
            return state
        state = replace(state, full_shape=state.hidden.shape)
        return state.map(lambda rows: self.tp_context.group.own_rows(rows.flatten(0, -2))[None])

    def _resume(self, inputs: Inputs) -> Activations:
        received, tokens = inputs.features, sum(inputs.lengths)
        if not self.sequence_parallel:
            received = all_gather(received, self.tp_context.group, tokens)
        hidden, *deepstack = (each.contiguous() for each in received.split(self.width, dim=1))
        if not self.sequence_parallel:
            state = self.part.resume(inputs, hidden)
            return replace(state, deepstack=[each.view_as(state.hidden) for each in deepstack])
        state = self.part.resume(inputs, hidden.new_empty(()).expand(tokens, self.width))
        state = replace(state, full_shape=state.hidden.shape, hidden=hidden, deepstack=deepstack)
        return state.map(lambda own: own[None])

    def _block(self, number: int, block: nn.Module, state: Activations) -> Activations:
        self.block_hooks.come_to(number, state.hidden)
        call = partial(self._call, _whole_block, block, self.tp_context, state.full_shape)
        return self.part.run_block(number, call, state)

    def _attention(self, number: int, block: nn.Module, state: Activations) -> Activations:
        call = partial(self._call, first_half, block, self.pausable[block])
        return replace(state, attended=self.part.run_block(number, call, state).hidden)

    def _rest(self, number: int, block: nn.Module, state: Activations) -> Activations:
        call = partial(self._call, second_half, block, self.pausable[block], state.attended)
        return self.part.run_block(number, call, state)

    def _call(self, function: Callable[..., Tensor], *arguments: Any, **options: Any) -> Tensor:
        """Selective recomputation is the compiler's to arrange. Full recomputation calls the graph again."""
        recompute = self.recompute if torch.is_grad_enabled() else "none"
        if self.compiled and recompute == "selective":
            return self.compiled(_selectively, self.compiled.watch, function, *arguments, **options)
        if self.compiled:
            function = partial(self.compiled, function)
        return _RECOMPUTING[recompute](function, *arguments, **options)

    def _hand_on(self, state: Activations) -> Activations:
        sent = torch.cat([state.hidden, *state.deepstack], dim=-1) if state.deepstack else state.hidden
        sent = sent.flatten(0, -2)
        return Activations(sent if self.sequence_parallel else self.tp_context.group.own_rows(sent))


def _whole_block(
    block: nn.Module,
    tp_context: TensorParallelContext,
    shape: torch.Size | None,
    hidden: Tensor,
    **options: Any,
) -> Tensor:
    # Set inside what is recomputed, since other microbatches run in between.
    tp_context.shape = shape
    try:
        return block(hidden, **options)
    finally:
        tp_context.shape = None
