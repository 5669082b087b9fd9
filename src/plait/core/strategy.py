"""A strategy is a choice on each of three axes: placement, assignment and order."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, get_args

from plait.core.errors import PlaitError
from plait.core.shapes import BatchShape, Ints

Placement = Literal["chained", "separate", "replicated", "nested"]
"""Where the parts live.

- `chained`: in the backbone's layout, with encoders ahead of its first stage and generators behind its last.
- `separate`: each part on its own devices, with its own layout.
- `replicated`: every part on every device, without a pipeline.
- `nested`: each part with its own layout, and each of its replicas within one of the backbone's.
"""

AssignmentRule = Literal["round_robin", "per_sample", "per_phase", "joint"]
"""Which replica gets which item.

- `round_robin`: samples go to the replicas in turn, and items stay with their samples.
- `per_sample`: whole samples are balanced, as in DistTrain's intra-microbatch reordering.
- `per_phase`: each phase's items are balanced on their own, as in OrchMLLM's post-balancing.
- `joint`: the items of all phases are balanced together.
"""

OrderRule = Literal["1f1b", "reordered_1f1b", "phase_by_phase", "encoder_pipelines", "bubble_filling"]
"""When each pass runs.

- `1f1b`: Megatron-LM's pipeline schedule, interleaved where there are virtual stages.
- `reordered_1f1b`: 1F1B after DistTrain's inter-microbatch reordering.
- `phase_by_phase`: the encoders, the backbone and then the generators, without a pipeline.
- `encoder_pipelines`: Optimus's split of the microbatches among encoder pipelines, which run in bubbles.
- `bubble_filling`: the other parts' passes fill the backbone's bubbles, wherever each step has them.
"""

AssignFunction = Callable[[BatchShape, Any], Ints]
"""Takes a batch and the `Plan`, and returns each sample's backbone replica. Every rank must get the same."""
OrderFunction = Callable[[Any, Ints], list[Any]]
"""Takes a `ReplicaGroup` and each sample's backbone replica, and returns the group's `Task`s in order."""

# The assignments and orders that work with each placement. A function works wherever there is a pipeline.
_ONE_F_ONE_B = ("round_robin", "per_sample"), ("1f1b", "reordered_1f1b")
_SUPPORTED = {
    "chained": _ONE_F_ONE_B,
    "separate": _ONE_F_ONE_B,
    "replicated": (("round_robin", "per_phase"), ("phase_by_phase",)),
    "nested": (("round_robin", "per_sample", "joint"), ("encoder_pipelines", "bubble_filling")),
}


@dataclass(frozen=True)
class Strategy:
    """A function given for an axis must be defined at a module's top level, since plans are pickled."""

    name: str
    placement: Placement
    assignment: AssignmentRule | AssignFunction
    order: OrderRule | OrderFunction
    overlap: bool = True
    """Whether tensor-parallel collectives overlap their matmuls, unless the recipe says otherwise."""

    def __post_init__(self) -> None:
        self._check("placement", get_args(Placement), takes_function=False)
        assignments, orders = _SUPPORTED[self.placement]
        self._check("assignment", assignments, takes_function=self.placement != "replicated")
        if self.assignment == "joint":
            self._check("order", ("bubble_filling",), takes_function=False)
        self._check("order", orders, takes_function=self.placement != "replicated")

    def _check(self, axis: str, names: tuple[str, ...], *, takes_function: bool) -> None:
        value = getattr(self, axis)
        if not (value in names or (takes_function and callable(value))):
            allowed = " or ".join([*names, "a function"] if takes_function else names)
            raise PlaitError(f"the strategy {self.name} cannot have the {axis} {value}; use {allowed}")

    @property
    def device_sharing(self) -> Literal["shared", "separate"]:
        """The value of `parallel.placement` that describes it."""
        return "separate" if self.placement == "separate" else "shared"

    @property
    def fills_bubbles(self) -> bool:
        return self.order in ("encoder_pipelines", "bubble_filling")

    @property
    def ties_encoders(self) -> bool:
        """Whether the encoders are scheduled as one, and so need the same `tp` and `pp`."""
        return self.order == "encoder_pipelines"

    @property
    def is_always_pipelined(self) -> bool:
        """Whether its steps are compiled as a pipeline's even when the backbone has one stage."""
        if callable(self.assignment) or callable(self.order):
            return True
        return self.placement == "separate" or (self.placement == "nested" and self.assignment != "joint")
