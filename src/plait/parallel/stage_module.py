"""Runs a stage of a part: its stem or the rows from the stage before, some blocks, and perhaps its head."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from plait.core.phases import Recomputation
from plait.models.interface import Bundle, Part
from plait.models.sublayers import find_sublayers
from plait.parallel.compiled_blocks import CompiledBlocks
from plait.parallel.fsdp import HEAD, STEM, ShardedPart, Step
from plait.parallel.overlap import Milestones
from plait.parallel.slices import PausableAttention, first_half, second_half
from plait.parallel.tensor.group import TensorParallelGroup
from plait.parallel.tensor.layers import Spread
from plait.parallel.tensor.operators import PRODUCTS, all_gather
from plait.parallel.zero1 import STEM_PLACE

_ATEN_PRODUCTS = torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.convolution.default
_KEEPING_PRODUCTS = partial(create_selective_checkpoint_contexts, [*_ATEN_PRODUCTS, *PRODUCTS])


def _selectively(function: Callable[..., Tensor], /, *arguments: Any, **options: Any) -> Tensor:
    return checkpoint(function, *arguments, use_reentrant=False, context_fn=_KEEPING_PRODUCTS, **options)


_RECOMPUTING: dict[str, Callable[..., Tensor]] = {
    "none": operator.call,
    "selective": _selectively,
    "full": partial(checkpoint, use_reentrant=False),
}


@dataclass
class StageModule:
    """In a tensor group every rank runs the stem and the head whole. Only its own rows go between stages."""

    part: Part
    spread: Spread = field(default_factory=lambda: Spread(TensorParallelGroup()))
    sequence_parallel: bool = False
    recompute: Recomputation = "none"
    width: int = 0
    """Of `hidden`, where rows from the stage before may have more beside it."""
    sharded: ShardedPart | None = None
    compiled: CompiledBlocks | None = None
    milestones: Milestones = field(default_factory=Milestones)
    pausable: dict[nn.Module, PausableAttention] = field(default_factory=dict)

    def __call__(self, inputs: Bundle, blocks: slice, finish: Callable[[Bundle], Bundle] = dict) -> Bundle:
        """A slice with a start takes `carried` in place of the stem. One with a stop has no head.

        `finish` follows the head, while its weights are at hand.
        """
        steps = self._steps(blocks, finish)
        if self.sharded:
            return self.sharded.run(steps, inputs)
        for _, step in steps:
            inputs = step(inputs)
        return inputs

    def wrap_inner_layers(self) -> None:
        for layer in self.part.inner_layers:
            layer.forward = partial(self._call, type(layer).forward, layer)

    def allow_slices(self) -> None:
        for block in self.part.blocks:
            name = find_sublayers(block)[0].entry
            self.pausable[block] = PausableAttention(block.get_submodule(name))
            block.set_submodule(name, self.pausable[block])

    def slices(self, blocks: slice) -> list[list[Callable[[Bundle], Bundle]]]:
        """The steps of each of a stage's slices. The first also has the stem, and the last the head."""
        (_, opening), *_, (_, closing) = self._steps(blocks, dict)
        slices: list[list[Callable[[Bundle], Bundle]]] = [
            [partial(half, number, block)]
            for number, block in self._numbered(blocks)
            for half in (self._attention, self._rest)
        ]
        slices[0].insert(0, opening)
        slices[-1].append(closing)
        return slices

    def keep_step(self, blocks: slice, no_rows: Tensor) -> Tensor:
        """A pass without work, which only takes part in the other replicas' collectives."""
        assert self.sharded
        return self.sharded.run([(key, dict) for key, _ in self._steps(blocks, dict)], {"hidden": no_rows})[
            "hidden"
        ]

    def _steps(self, blocks: slice, finish: Callable[[Bundle], Bundle]) -> list[Step]:
        def head(bundle: Bundle) -> Bundle:
            self.milestones.come_to(len(self.part.blocks), bundle.get("hidden"))
            if self.sequence_parallel:
                ranks, shape = self.spread.ranks, bundle["shape"]
                bundle = _changed(
                    bundle, lambda own: all_gather(own.squeeze(0), ranks, shape[:-1].numel()).view(shape)
                )
            return finish(self.part.head(bundle))

        return [
            (None, self._resume) if blocks.start else (STEM, self._stem),
            *((block, partial(self._block, number, block)) for number, block in self._numbered(blocks)),
            (HEAD, head) if blocks.stop is None else (None, self._hand_on),
        ]

    def _numbered(self, blocks: slice) -> list[tuple[int, nn.Module]]:
        return list(enumerate(self.part.blocks))[blocks]

    def _stem(self, inputs: Bundle) -> Bundle:
        self.milestones.come_to(STEM_PLACE)
        bundle = self.part.stem(inputs)
        if not self.sequence_parallel:
            return bundle
        bundle = {**bundle, "shape": bundle["hidden"].shape}
        return _changed(bundle, lambda rows: self.spread.ranks.own_rows(rows.flatten(0, -2))[None])

    def _resume(self, inputs: Bundle) -> Bundle:
        rows, tokens = inputs["carried"], sum(inputs["lengths"])
        if not self.sequence_parallel:
            rows = all_gather(rows, self.spread.ranks, tokens)
        hidden, *beside = (each.contiguous() for each in rows.split(self.width, dim=1))
        if not self.sequence_parallel:
            bundle = self.part.resume(inputs, hidden)
            return {**bundle, "beside": [each.view_as(bundle["hidden"]) for each in beside]}
        bundle = self.part.resume(inputs, hidden.new_empty(()).expand(tokens, self.width))
        own = {"hidden": hidden[None], "beside": [each[None] for each in beside]}
        return {**bundle, "shape": bundle["hidden"].shape, **own}

    def _block(self, number: int, block: nn.Module, bundle: Bundle) -> Bundle:
        self.milestones.come_to(number, bundle["hidden"])
        shape = bundle["shape"] if self.sequence_parallel else None
        return self.part.run_block(
            number, partial(self._call, _whole_block, block, self.spread, shape), bundle
        )

    def _attention(self, number: int, block: nn.Module, bundle: Bundle) -> Bundle:
        call = partial(self._call, first_half, block, self.pausable[block])
        return {**bundle, "attended": self.part.run_block(number, call, bundle)["hidden"]}

    def _rest(self, number: int, block: nn.Module, bundle: Bundle) -> Bundle:
        call = partial(self._call, second_half, block, self.pausable[block], bundle["attended"])
        return self.part.run_block(number, call, bundle)

    def _call(self, function: Callable[..., Tensor], *arguments: Any, **options: Any) -> Tensor:
        """Selective recomputation is the compiler's to arrange. Full recomputation calls the graph again."""
        recompute = self.recompute if torch.is_grad_enabled() else "none"
        if self.compiled and recompute == "selective":
            return self.compiled(_selectively, self.compiled.watch, function, *arguments, **options)
        if self.compiled:
            function = partial(self.compiled, function)
        return _RECOMPUTING[recompute](function, *arguments, **options)

    def _hand_on(self, bundle: Bundle) -> Bundle:
        rows, beside = bundle["hidden"], bundle.get("beside")
        rows = (torch.cat([rows, *beside], dim=-1) if beside else rows).flatten(0, -2)
        return {"hidden": rows if self.sequence_parallel else self.spread.ranks.own_rows(rows)}


def _whole_block(
    block: nn.Module, spread: Spread, shape: torch.Size | None, hidden: Tensor, **options: Any
) -> Tensor:
    # Set inside what is recomputed, since other microbatches run in between.
    spread.shape = shape
    try:
        return block(hidden, **options)
    finally:
        spread.shape = None


def _changed(bundle: Bundle, change: Callable[[Tensor], Tensor]) -> Bundle:
    return {
        **bundle,
        "hidden": change(bundle["hidden"]),
        "beside": list(map(change, bundle.get("beside", ()))),
    }
