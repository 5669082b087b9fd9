"""`sharding: full`, through FSDP2: a stem, a block or a head is whole only while it computes.

FSDP2's collectives follow each rank's autograd graph. So that they match on all replicas, whatever each was
given to compute, every unit is tied into the graph and has a gradient for every trainable weight.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from plait.core.arithmetic import ceil_div
from plait.models.inputs import Activations
from plait.parallel.zero1 import Bucket, ShardFragment

STEM, HEAD = "stem", "head"
Step = Callable[[Activations], Activations]
UnitStep = tuple[Hashable, Step]
"""A step, with the key of the FSDP unit whose weights it needs, or None."""
Reader = Callable[[nn.Parameter, slice, Tensor], object]
"""Reads some rows of a parameter into a tensor."""


class _Unit(nn.Module):
    def __init__(self, modules: Sequence[nn.Module], *, holds_loss: bool) -> None:
        super().__init__()
        self.own, self.inner, self.holds_loss = nn.ModuleList(modules), nn.ModuleList(), holds_loss

    def forward(self, hidden: Tensor | None, compute: Callable[[Tensor | None], Tensor]) -> Tensor:
        if not torch.is_grad_enabled():
            return compute(hidden)
        learning = [weight for weight in self.own.parameters() if weight.requires_grad]

        def provide_gradients(_: object = None) -> None:
            for weight in learning:
                if weight.grad is None:
                    weight.grad_dtype = None
                    weight.grad = torch.zeros_like(weight, dtype=torch.float32)

        # The loss finds the vocabulary's gradient in the forward pass.
        if self.holds_loss:
            provide_gradients()
        output = _in_graph(compute(hidden).clone())  # FSDP2 wants no view.
        output.register_hook(provide_gradients)
        return output


class ShardedPart:
    def __init__(
        self, units: Mapping[Hashable, Sequence[nn.Module]], replicas: dist.ProcessGroup, device: torch.device
    ) -> None:
        self.replicas, self.device = replicas, device
        # A matrix that the stem and the head share is whole from the one to the other.
        users = Counter(
            weight for modules in units.values() for weight in nn.ModuleList(modules).parameters()
        )
        tied = [
            each
            for modules in units.values()
            for each in modules
            if any(users[w] > 1 for w in each.parameters())
        ]
        self.units = {
            key: _Unit([module for module in modules if module not in tied], holds_loss=key == HEAD)
            for key, modules in units.items()
        }
        self.root = _Unit(tied, holds_loss=True)
        self.root.inner.extend(self.units.values())

    def load(self, read: Reader, dtype: torch.dtype) -> dict[Tensor, nn.Parameter]:
        """Shard the weights, and read this rank's rows. Gives what has taken each one's place."""
        policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        replaced: dict[Tensor, nn.Parameter] = {}
        mesh = DeviceMesh.from_group(self.replicas, self.device.type)
        for unit in (*self.units.values(), self.root):
            originals = list(unit.own.parameters())
            for weight in originals:
                stored_as = torch.float32 if weight.requires_grad else dtype
                weight.data = torch.empty(weight.shape, dtype=stored_as, device=self.device)
            sharded: Any = fully_shard(unit, mesh=mesh, reshard_after_forward=True, mp_policy=policy)
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)
            for original, weight in zip(originals, unit.own.parameters(), strict=True):
                original.data = original.new_empty(0)
                read(original, _own_rows(weight, self.replicas), local(weight))
                replaced[original] = weight
        return replaced

    def run(self, steps: Sequence[UnitStep], state: Activations) -> Activations:
        def all_steps(state: Activations) -> Activations:
            for key, step in steps:
                if key is None:
                    state = step(state)
                else:
                    # The stem's inputs differ in kind among the ranks, so FSDP2 is not shown them.
                    hidden = None if key == STEM else _in_graph(state.hidden)
                    state = _through(self.units[key], step, state, hidden)
            return state

        return _through(self.root, all_steps, state, None)


def _through(unit: _Unit, step: Step, state: Activations, hidden: Tensor | None) -> Activations:
    """Runs a step inside the unit's `forward`, around which FSDP2 all-gathers and reduce-scatters."""

    def compute(given: Tensor | None) -> Tensor:
        nonlocal state
        state = step(state if given is None else replace(state, hidden=given))
        return state.hidden

    output = unit(hidden, compute)
    return replace(state, hidden=output)


class ShardedParameters:
    """The counterpart of `FlatParameters` for weights that FSDP2 has sharded."""

    def __init__(self, parameters: Sequence[nn.Parameter], replicas: dist.ProcessGroup) -> None:
        self.parameters, self.replicas, self.buckets = parameters, replicas, []
        for parameter in parameters:
            parameter.grad = torch.zeros_like(parameter)
            weights, gradients = local(parameter).view(1, -1), local(parameter.grad).view(1, -1)
            self.buckets += [Bucket(weights, gradients, weights[0], 0)] if weights.numel() else []

    def fragments(self) -> Iterator[ShardFragment]:
        held = ((index, each) for index, each in enumerate(self.parameters) if local(each).numel())
        for (index, parameter), bucket in zip(held, self.buckets, strict=True):
            start = _own_rows(parameter, self.replicas).start * parameter.shape[1:].numel()
            yield ShardFragment(index, start, bucket, range(len(bucket.master)))


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of a tensor."""
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]


def _own_rows(weight: Tensor, replicas: dist.ProcessGroup) -> slice:
    """This rank's rows of a weight, as `torch.chunk` divides them."""
    start = ceil_div(len(weight), replicas.size()) * replicas.rank()
    return slice(start, start + len(local(weight)))


def _in_graph(hidden: Tensor) -> Tensor:
    return hidden if hidden.requires_grad or not torch.is_grad_enabled() else hidden.detach().requires_grad_()
