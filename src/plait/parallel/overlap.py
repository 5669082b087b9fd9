"""Lets the backbone's gather and reduction overlap its own first and last pass, bucket by bucket.

A bucket's weights are waited for at the first block that reads any. Its gradients leave once the backward
pass is through with that block. Neither changes the order in which a rank launches its transfers.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import pairwise

from torch import Tensor, nn

from plait.core.parts import BACKBONE
from plait.core.program import (
    AllGatherWeights,
    Backward,
    Forward,
    Post,
    RankProgram,
    ReduceScatterGradients,
    Wait,
)
from plait.distributed.collectives import Pending, all_gather, reduce_scatter
from plait.models.interface import Part
from plait.parallel.optimizer import ParameterGroup, ShardedOptimizer
from plait.parallel.zero1 import STEM_PLACE, Bucket

Due = deque[tuple[int, Callable[[], object]]]


def first_places(part: Part) -> dict[nn.Parameter, int]:
    """The block at which a forward pass first reads each weight."""
    owners = [part.stem_modules(), *([block] for block in part.blocks), part.head_modules]
    return {
        weight: place
        for place, modules in reversed(list(enumerate(owners, STEM_PLACE)))
        for module in modules
        for weight in module.parameters()
    }


class BlockHooks:
    """Calls that are due before a forward pass comes to a place, or after a backward pass has left one."""

    def __init__(self) -> None:
        self.before: Due = deque()
        self.after: Due = deque()

    def come_to(self, place: int, hidden: Tensor | None = None) -> None:
        while self.before and self.before[0][0] <= place:
            self.before.popleft()[1]()
        # Autograd runs the newest node first, so by this hook all that was computed from here on is done.
        if hidden is not None and hidden.requires_grad:
            hidden.register_hook(partial(self._leave, place))

    def _leave(self, place: int, _: Tensor) -> None:
        while self.after and self.after[0][0] >= place:
            self.after.popleft()[1]()

    def catch_up(self) -> None:
        for due in (self.before, self.after):
            while due:
                due.popleft()[1]()


class Replicas:
    """Launches a step's all-gathers and reduce-scatters. All ranks take a part's buckets in one order."""

    def __init__(self, optimizer: ShardedOptimizer, block_hooks: BlockHooks, actions: RankProgram) -> None:
        self.optimizer, self.block_hooks, self.actions = optimizer, block_hooks, actions
        post = Post(ReduceScatterGradients(BACKBONE))
        self.before_reduction = next((one for one, other in pairwise(actions) if other == post), None)
        self.early: Pending | None = None

    def gather(self, part: str) -> Pending:
        waits = [
            (bucket.first_place, wait)
            for param_group, bucket in self._buckets(part)
            for wait in all_gather(bucket.weights, param_group.replicas)
        ]
        if part == BACKBONE and self._opens_with_the_backbone():
            return [partial(self.block_hooks.before.extend, waits)]
        return [wait for _, wait in waits]

    def prepare_for(self, backward: Backward) -> None:
        """Only with no other transfer between the pass and the reduction, which it would overtake."""
        if backward is self.before_reduction and backward.microbatch.phase == BACKBONE:
            self.early = []
            self.block_hooks.after.extend(self._reductions(BACKBONE, self.early))

    def reduce(self, part: str) -> Pending:
        pending, self.early = self.early, None
        if pending is None:
            pending = []
            self.block_hooks.after.extend(self._reductions(part, pending))
        self.block_hooks.catch_up()
        return pending

    def _reductions(self, part: str, pending: Pending) -> list[tuple[int, Callable[[], object]]]:
        def start(param_group: ParameterGroup, bucket: Bucket) -> None:
            pending.extend(reduce_scatter(bucket.gradients, param_group.replicas))

        return [
            (bucket.first_place, partial(start, param_group, bucket))
            for param_group, bucket in self._buckets(part)[::-1]
        ]

    def _buckets(self, part: str) -> list[tuple[ParameterGroup, Bucket]]:
        return sorted(self.optimizer.buckets([part]), key=lambda each: each[1].first_place)

    def _opens_with_the_backbone(self) -> bool:
        following = self.actions[self.actions.index(Wait(AllGatherWeights(BACKBONE))) :]
        first = next((each for each in following if not isinstance(each, Post | Wait)), None)
        return isinstance(first, Forward) and first.microbatch.phase == BACKBONE
