"""Sends and receives between phases and between pipeline stages. Features are routed by item id."""

from collections import Counter
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from plait.core.arithmetic import ceil_div
from plait.core.plan import Plan, exchanged_items
from plait.core.program import AllToAll, Forward, Microbatch, Post, RankProgram, SendRecv
from plait.core.shapes import BatchShape, ItemKey
from plait.distributed.collectives import Pending, start_send_recv, waiting


class FeatureBuffer:
    """Holds each item's features from when they are made or received until their last use."""

    def __init__(self, batch: BatchShape, no_features: Tensor) -> None:
        self.batch, self.no_features = batch, no_features
        self.rows: dict[ItemKey, Tensor] = {}
        self.uses: Counter[ItemKey] = Counter()

    def sizes(self, phase: str, items: Sequence[int]) -> list[int]:
        return self.batch.items[phase].backbone_tokens[list(items)].tolist()

    def put(self, phase: str, items: Sequence[int], rows: Tensor) -> None:
        for item, piece in zip(items, rows.split(self.sizes(phase, items)), strict=True):
            if self.uses[phase, item]:
                self.rows[phase, item] = piece

    def expect(self, phase: str, items: Sequence[int]) -> Tensor:
        """Allocates and stores features that are yet to be received."""
        rows = self.no_features.new_empty(sum(self.sizes(phase, items)), self.no_features.shape[1])
        self.put(phase, items, rows)
        return rows

    def take(self, phase: str, items: Sequence[int]) -> Tensor:
        taken = torch.cat([self.no_features, *(self.rows[phase, item] for item in items)])
        self.uses.subtract((phase, item) for item in items)
        for item in items:
            if not self.uses[phase, item]:
                self.rows.pop((phase, item), None)
        return taken


class Boundary:
    def __init__(
        self,
        actions: RankProgram,
        batch: BatchShape,
        plan: Plan,
        no_features: Tensor,
        group: dist.ProcessGroup,
    ) -> None:
        """`no_features` is an empty tensor with the rows' width, type and device."""
        self.outputs, self.gradients = FeatureBuffer(batch, no_features), FeatureBuffer(batch, no_features)
        self.carried: dict[tuple[Microbatch, bool], Tensor] = {}
        """A microbatch's input at a pipeline stage, and under the key True that input's gradient."""
        self.batch, self.plan, self.no_features, self.group = batch, plan, no_features, group
        self._count_uses(actions)

    def _count_uses(self, actions: RankProgram) -> None:
        """Between TP groups of unequal size, a rank may send rows to several others, or to none."""
        buffers = self.outputs, self.gradients
        for action in actions:
            match action:
                case Forward(microbatch):
                    for buffer, items in zip(
                        buffers, exchanged_items(self.plan, self.batch, microbatch), strict=True
                    ):
                        buffer.uses.update(items)
                case Post(AllToAll(phase, gradients, sends)):
                    buffers[gradients].uses.update((phase, item) for _, items in sends for item in items)
                case Post(SendRecv(source, _, phase, items, gradients, None)) if source == self.group.rank():
                    buffers[gradients].uses.update((phase, item) for item in items)

    def post_message(self, message: SendRecv) -> Pending:
        phase, members, sending = message.phase, message.members, message.source == self.group.rank()
        buffer = self.gradients if message.gradients else self.outputs
        key = Microbatch(phase, members, message.stage or 0), message.gradients
        if sending:
            rows = (
                buffer.take(phase, members) if message.stage is None else self.carried.pop(key).contiguous()
            )
            return waiting(dist.isend(rows, message.target, self.group))
        if message.stage is None:
            rows = buffer.expect(phase, members)
        else:
            tokens = int(self.batch.tokens_of(phase)[list(members)].sum())
            rows = self.carried[key] = self.no_features.new_empty(
                ceil_div(tokens, self.plan.phases[phase].tp),
                self.plan.phases[phase].width_into(message.stage),
            )
        return waiting(dist.irecv(rows, message.source, self.group))

    def post(self, exchange: AllToAll) -> Pending:
        """The incoming features are stored at once; the program waits before it takes them."""
        buffer, phase = self.gradients if exchange.gradients else self.outputs, exchange.phase
        sent = {peer: buffer.take(phase, items) for peer, items in exchange.sends}
        received = {peer: buffer.expect(phase, items) for peer, items in exchange.receives}
        return start_send_recv(sent, received, self.group)
