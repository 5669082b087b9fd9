"""One step as data: for each rank, a list of small printable actions."""

from collections.abc import Sequence
from dataclasses import dataclass

from plait.core.parts import GENERATORS

# For each peer in ascending order, the ids of the items that travel, in the order of their rows.
Route = tuple[tuple[int, tuple[int, ...]], ...]


@dataclass(frozen=True)
class Microbatch:
    """Ids that are computed together: samples in the backbone, and items in any other phase."""

    phase: str
    members: tuple[int, ...]
    stage: int = 0
    dummy: int = 0
    """Numbers those without members, with which a rank keeps step with the others that shard its weights."""

    def at(self, stage: int) -> "Microbatch":
        return Microbatch(self.phase, self.members, stage, self.dummy)

    def __str__(self) -> str:
        return f"{self.phase}{list(self.members)}" + (f" at stage {self.stage}" if self.stage else "")


@dataclass(frozen=True)
class Forward:
    microbatch: Microbatch
    keep: bool
    """Whether its activations are held for a backward pass."""
    done: int = 0
    """Its slices that have run already."""

    def __str__(self) -> str:
        return f"{'finish ' * bool(self.done)}forward {self.microbatch}" + (
            "" if self.keep else " without a graph"
        )


@dataclass(frozen=True)
class Recompute:
    """Rebuild the activations that a forward pass did not keep."""

    microbatch: Microbatch

    def __str__(self) -> str:
        return f"recompute {self.microbatch}"


@dataclass(frozen=True)
class Backward:
    microbatch: Microbatch
    done: int = 0
    split: bool = False
    """Whether its matrices' gradients are left to a `WeightGradients`."""

    def __str__(self) -> str:
        return f"{'finish ' * bool(self.done)}backward {self.microbatch}" + " for the inputs" * self.split


@dataclass(frozen=True)
class WeightGradients:
    microbatch: Microbatch

    def __str__(self) -> str:
        return f"backward {self.microbatch} for the weights"


@dataclass(frozen=True)
class Slices:
    """Some of an encoder's pass. The first takes the pass's inputs, and the pass itself gives its outputs."""

    whole: Forward | Backward
    slices: range
    gaps: range = range(0)
    """The collectives of the backbone pass that follows, inside which they run. Without any, they run now."""

    @property
    def microbatch(self) -> Microbatch:
        return self.whole.microbatch

    def __str__(self) -> str:
        place = f" in gaps {self.gaps[0]} to {self.gaps[-1]}" if self.gaps else ""
        return f"slices {self.slices[0]} to {self.slices[-1]} of {self.whole}{place}"


@dataclass(frozen=True)
class AllToAll:
    """An all-to-all of the rows that a phase trades with the backbone, or of their gradients.

    Those are an encoder's outputs, and a generator's conditions.
    """

    phase: str
    gradients: bool
    sends: Route
    receives: Route

    @property
    def peers(self) -> list[int]:
        """Only they take part in this side."""
        return sorted({peer for peer, _ in (*self.sends, *self.receives)})

    def __str__(self) -> str:
        sends = [f"{list(items)} to {peer}" for peer, items in self.sends]
        receives = [f"{list(items)} from {peer}" for peer, items in self.receives]
        payload = "gradients" if self.gradients else "conditions" if self.phase in GENERATORS else "outputs"
        return f"exchange {self.phase} {payload}: {', '.join(sends + receives) or 'nothing'}"


@dataclass(frozen=True)
class SendRecv:
    """Rows from one rank to another, or their gradients. Both ranks post the same message."""

    source: int
    target: int
    phase: str
    members: tuple[int, ...]
    gradients: bool
    stage: int | None = None
    """The stage whose input these are. None for the rows that items trade with the backbone."""

    def __str__(self) -> str:
        payload = f"{self.phase}{list(self.members)} " + (
            "rows" if self.stage is None else f"stage {self.stage} inputs"
        )
        return f"{'gradients of ' * self.gradients}{payload} from {self.source} to {self.target}"


@dataclass(frozen=True)
class AllReduceEmbedding:
    """Sum the reduced gradients of the two copies of a tied embedding, at the pipeline's ends."""

    def __str__(self) -> str:
        return "sum tied gradients"


@dataclass(frozen=True)
class AllReduceTensorParallel:
    """Sum the gradients of the weights that several ranks of a tensor group hold, such as norms."""

    part: str

    def __str__(self) -> str:
        return f"sum {self.part}'s shared gradients"


@dataclass(frozen=True)
class ReduceScatterGradients:
    """Sum a part's gradients over its replicas, leaving each rank the sum for its own shard."""

    part: str

    def __str__(self) -> str:
        return f"reduce {self.part} gradients"


@dataclass(frozen=True)
class AllReduceTotals:
    """Sum the losses, and these parts' squared gradient norm, over the ranks."""

    parts: tuple[str, ...]

    def __str__(self) -> str:
        return "sum loss and gradient norm"


@dataclass(frozen=True)
class AllGatherWeights:
    part: str

    def __str__(self) -> str:
        return f"gather {self.part} weights"


Transfer = (
    AllToAll
    | SendRecv
    | AllReduceEmbedding
    | AllReduceTensorParallel
    | ReduceScatterGradients
    | AllReduceTotals
    | AllGatherWeights
)


@dataclass(frozen=True)
class Post:
    transfer: Transfer

    def __str__(self) -> str:
        return f"post {self.transfer}"


@dataclass(frozen=True)
class Wait:
    transfer: Transfer

    def __str__(self) -> str:
        return f"wait {self.transfer}"


@dataclass(frozen=True)
class Update:
    """Divide, clip, and step this rank's shard of these parts."""

    parts: tuple[str, ...]

    def __str__(self) -> str:
        return f"update {', '.join(self.parts)}"


Computation = Forward | Recompute | Backward | WeightGradients | Slices
Action = Computation | Post | Wait | Update
RankProgram = Sequence[Action]
Program = Sequence[RankProgram]


def format_program(program: Program) -> str:
    lines = []
    for rank, actions in enumerate(program):
        lines += [f"rank {rank}", *(f"  {action}" for action in actions)]
    return "\n".join(lines)
