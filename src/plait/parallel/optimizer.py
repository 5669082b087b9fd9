"""An optimizer whose state is sharded over each part's replicas."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from plait.models.weights.tensor_files import Region
from plait.parallel.zero1 import ALIGNMENT, Bucket, Piece
from plait.recipe import TrainSettings

MOMENTS = ("exp_avg", "exp_avg_sq")
"""AdamW's names for its state, which checkpoints also use."""


class Store(Protocol):
    @property
    def buckets(self) -> Sequence[Bucket]: ...

    def pieces(self) -> Iterator[Piece]: ...


@dataclass(frozen=True)
class ParameterGroup:
    """Weights of one part that learn, and are treated alike."""

    part: str
    weights: Sequence[tuple[str, Region]]
    """Each one's name in the model, and what the rank's replica has of it."""
    store: Store
    decays: bool
    counts: bool
    """Of the copies at a pipeline's ends, or in a tensor group, one counts in the norm and is saved."""
    replicas: dist.ProcessGroup
    sharers: dist.ProcessGroup | None
    """The ranks of its tensor group that have the same weights, if there are others."""
    tied: bool = False
    """Whether it is a matrix that both of a pipeline's ends have, in buckets that are alike."""


class ShardedOptimizer:
    def __init__(self, lots: Sequence[ParameterGroup], settings: TrainSettings, device: torch.device) -> None:
        self.lots, self.device, self.grad_clip = lots, device, settings.grad_clip
        groups: list[dict[str, Any]] = [{"params": [], "part": None}]  # A rank may have nothing to step.
        for lot in lots:
            masters = [bucket.master for bucket in lot.store.buckets]
            groups.append(
                {"params": masters, "weight_decay": settings.weight_decay * lot.decays, "part": lot.part}
            )
        self.inner: torch.optim.Optimizer
        if settings.optimizer == "adamw":
            self.inner = torch.optim.AdamW(groups, betas=settings.betas, fused=True)
            # As its first step would, so that a checkpoint can be read into the state, or out of it.
            for master in (master for group in groups for master in group["params"]):
                moments = {name: torch.zeros_like(master) for name in MOMENTS}
                self.inner.state[master] = {"step": master.new_zeros(()), **moments}
        else:
            self.inner = torch.optim.SGD(groups, fused=True)

    def buckets(self, parts: Iterable[str]) -> list[tuple[ParameterGroup, Bucket]]:
        return [
            (lot, bucket)
            for part in parts
            for lot in self.lots
            if lot.part == part
            for bucket in lot.store.buckets
        ]

    def squared_norm(self, parts: Iterable[str]) -> Tensor:
        """Of this rank's shards of the reduced gradients."""
        total = torch.zeros((), device=self.device)
        for gradients in (bucket.own_gradients for lot, bucket in self.buckets(parts) if lot.counts):
            # By short rows: one fp32 norm over millions of numbers loses digits on a CPU.
            rows, rest = gradients.tensor_split([len(gradients) - len(gradients) % ALIGNMENT])
            total += rows.view(-1, ALIGNMENT).norm(dim=1).square().sum() + rest.square().sum()
        return total

    def step(self, learning_rates: Mapping[str, float], divisor: int, norm: Tensor, finite: Tensor) -> None:
        """Step the parts that are given a rate, if the step is `finite`. `norm` is the divided gradient's."""
        scale = torch.full_like(norm, divisor)
        if self.grad_clip is not None:
            scale *= ((norm + 1e-6) / self.grad_clip).clamp(min=1.0)
        buckets = [bucket for _, bucket in self.buckets(learning_rates)]
        for bucket in buckets:
            bucket.master.grad = bucket.own_gradients
        for group in self.inner.param_groups:
            group["lr"] = learning_rates.get(group["part"], 0.0)
        # The fused kernels read these on the device, as they do for a gradient scaler, and divide as they go.
        self.inner.grad_scale = scale.float()  # type: ignore[attr-defined]
        self.inner.found_inf = finite.logical_not().float()  # type: ignore[attr-defined]
        self.inner.step()
        self.inner.zero_grad()
        for bucket in buckets:
            if bucket.weights.dtype != bucket.master.dtype:
                bucket.weights[bucket.rank].copy_(bucket.master)

    def clear_gradients(self, parts: Iterable[str]) -> None:
        for _, bucket in self.buckets(parts):
            bucket.gradients.zero_()

    def moments(self, bucket: Bucket) -> dict[str, Tensor]:
        state = self.inner.state.get(bucket.master)
        return {name: state[name] for name in MOMENTS} if state else {}

    def updates(self) -> dict[str, int]:
        """How often AdamW has stepped each of the rank's parts."""
        return {part: int(count) for part, count in dict(self._counts()).items()}

    def set_updates(self, updates: Mapping[str, int]) -> None:
        for part, count in self._counts():
            count.fill_(updates[part])

    def _counts(self) -> Iterator[tuple[str, Tensor]]:
        for lot in self.lots:
            states = (self.inner.state.get(bucket.master) for bucket in lot.store.buckets)
            yield from ((lot.part, state["step"]) for state in states if state)
