"""An optimizer whose state is sharded over each part's replicas."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from plait.models.weights.tensor_files import Region
from plait.parallel.zero1 import ALIGNMENT, Bucket, ShardFragment
from plait.recipe import TrainSettings

MOMENTS = ("exp_avg", "exp_avg_sq")
"""AdamW's names for its state, which checkpoints also use."""


class Store(Protocol):
    @property
    def buckets(self) -> Sequence[Bucket]: ...

    def fragments(self) -> Iterator[ShardFragment]: ...


@dataclass(frozen=True)
class ParameterGroup:
    """Trainable weights of one part that are treated alike."""

    part: str
    weights: Sequence[tuple[str, Region]]
    """Each weight's name in the model, and the region of it that this rank's replica has."""
    store: Store
    decays: bool
    counts: bool
    """Whether this copy counts in the norm and is saved. Of tied or TP-replicated copies, one does."""
    replicas: dist.ProcessGroup
    tp_replicas: dist.ProcessGroup | None
    """The ranks of its TP group that have the same weights, if there are others."""
    tied: bool = False
    """Whether it is a matrix that both of a pipeline's ends have, in buckets that are alike."""


class ShardedOptimizer:
    def __init__(
        self, param_groups: Sequence[ParameterGroup], settings: TrainSettings, device: torch.device
    ) -> None:
        self.param_groups, self.device, self.grad_clip = param_groups, device, settings.grad_clip
        groups: list[dict[str, Any]] = [{"params": [], "part": None}]  # A rank may have nothing to step.
        for param_group in param_groups:
            masters = [bucket.master for bucket in param_group.store.buckets]
            groups.append(
                {
                    "params": masters,
                    "weight_decay": settings.weight_decay if param_group.decays else 0.0,
                    "part": param_group.part,
                }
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
            (param_group, bucket)
            for part in parts
            for param_group in self.param_groups
            if param_group.part == part
            for bucket in param_group.store.buckets
        ]

    def squared_norm(self, parts: Iterable[str]) -> Tensor:
        """The squared norm of this rank's shards of the reduced gradients."""
        total = torch.zeros((), device=self.device)
        for gradients in (
            bucket.own_gradients for param_group, bucket in self.buckets(parts) if param_group.counts
        ):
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
        """The number of times that AdamW has stepped each of this rank's parts."""
        return {part: int(count) for part, count in dict(self._counts()).items()}

    def set_updates(self, updates: Mapping[str, int]) -> None:
        for part, count in self._counts():
            count.fill_(updates[part])

    def _counts(self) -> Iterator[tuple[str, Tensor]]:
        for param_group in self.param_groups:
            states = (self.inner.state.get(bucket.master) for bucket in param_group.store.buckets)
            yield from ((param_group.part, state["step"]) for state in states if state)
