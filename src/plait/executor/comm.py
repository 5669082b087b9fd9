"""Between phases, and between stages: rows that are kept by id, and routed by it."""

from collections import Counter
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from plait.core.plan import Plan, exchanged_items
from plait.core.program import AllToAll, Forward, Microbatch, Post, RankProgram, SendRecv
from plait.core.shapes import BatchShape, ItemKey
from plait.distributed.collectives import Pending, start_send_recv, waiting


class Shelf:
    """Each item's rows, from when they are made or received until they are last used or sent."""

    def __init__(self, batch: BatchShape, no_rows: Tensor) -> None:
        self.batch, self.no_rows = batch, no_rows
        self.rows: dict[ItemKey, Tensor] = {}
        self.uses: Counter[ItemKey] = Counter()

    def sizes(self, phase: str, items: Sequence[int]) -> list[int]:
        return self.batch.items[phase].backbone_tokens[list(items)].tolist()

    def put(self, phase: str, items: Sequence[int], rows: Tensor) -> None:
        for item, piece in zip(items, rows.split(self.sizes(phase, items)), strict=True):
            if self.uses[phase, item]:
                self.rows[phase, item] = piece

    def expect(self, phase: str, items: Sequence[int]) -> Tensor:
        """Shelves rows that are yet to be received."""
        rows = self.no_rows.new_empty(sum(self.sizes(phase, items)), self.no_rows.shape[1])
        self.put(phase, items, rows)
        return rows

    def take(self, phase: str, items: Sequence[int]) -> Tensor:
        taken = torch.cat([self.no_rows, *(self.rows[phase, item] for item in items)])
        self.uses.subtract((phase, item) for item in items)
        for item in items:
            if not self.uses[phase, item]:
                self.rows.pop((phase, item), None)
        return taken


class Boundary:
    def __init__(
        self, actions: RankProgram, batch: BatchShape, plan: Plan, no_rows: Tensor, group: dist.ProcessGroup
    ) -> None:
        """`no_rows` is an empty tensor with the rows' width, type and device."""
        self.outputs, self.gradients = Shelf(batch, no_rows), Shelf(batch, no_rows)
        self.carried: dict[tuple[Microbatch, bool], Tensor] = {}
        """Between stages: a microbatch's input at a stage, and under True that input's gradient."""
        self.batch, self.plan, self.no_rows, self.group = batch, plan, no_rows, group
        self._count_uses(actions)

    def _count_uses(self, actions: RankProgram) -> None:
        """Between tensor groups of unequal size, a rank may send rows to several others, or to none."""
        shelves = self.outputs, self.gradients
        for action in actions:
            match action:
                case Forward(microbatch):
                    for shelf, items in zip(
                        shelves, exchanged_items(self.plan, self.batch, microbatch), strict=True
                    ):
                        shelf.uses.update(items)
                case Post(AllToAll(phase, gradients, sends)):
                    shelves[gradients].uses.update((phase, item) for _, items in sends for item in items)
                case Post(SendRecv(source, _, phase, items, gradients, None)) if source == self.group.rank():
                    shelves[gradients].uses.update((phase, item) for item in items)

    def post_message(self, message: SendRecv) -> Pending:
        phase, members, sending = message.phase, message.members, message.source == self.group.rank()
        shelf = self.gradients if message.gradients else self.outputs
        key = Microbatch(phase, members, message.stage or 0), message.gradients
        if sending:
            rows = shelf.take(phase, members) if message.stage is None else self.carried.pop(key).contiguous()
            return waiting(dist.isend(rows, message.target, self.group))
        if message.stage is None:
            rows = shelf.expect(phase, members)
        else:
            tokens = int(self.batch.tokens_of(phase)[list(members)].sum())
            rows = self.carried[key] = self.no_rows.new_empty(
                -(-tokens // self.plan.phases[phase].tp), self.plan.phases[phase].width_into(message.stage)
            )
        return waiting(dist.irecv(rows, message.source, self.group))

    def post(self, exchange: AllToAll) -> Pending:
        """The incoming rows are shelved at once; the program waits before it takes them."""
        shelf, phase = self.gradients if exchange.gradients else self.outputs, exchange.phase
        sent = {peer: shelf.take(phase, items) for peer, items in exchange.sends}
        received = {peer: shelf.expect(phase, items) for peer, items in exchange.receives}
        return start_send_recv(sent, received, self.group)
