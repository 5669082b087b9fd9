"""One step as data: for each rank, a list of small printable actions."""

from collections.abc import Sequence
from dataclasses import dataclass

from plait.core.parts import GENERATORS

# For each peer in ascending order, the ids of the items that are sent, in the order of their embeddings.
Route = tuple[tuple[int, tuple[int, ...]], ...]


@dataclass(frozen=True)
class Microbatch:
    """Ids that are computed together: samples in the backbone, and items in any other phase."""

    phase: str
    members: tuple[int, ...]
    stage: int = 0
    dummy: int = 0
    """The number of a dummy microbatch: one without members, which keeps an idle FSDP rank in lockstep."""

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
    """How many of its slices have run already."""

    def __str__(self) -> str:
        verb = "finish forward" if self.done else "forward"
        return f"{verb} {self.microbatch}" + ("" if self.keep else " without a graph")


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
    """Whether it computes only input gradients, and leaves its matrices' to a `WeightGradients`."""

    def __str__(self) -> str:
        verb = "finish backward" if self.done else "backward"
        return f"{verb} {self.microbatch}" + (" for the inputs" if self.split else "")


@dataclass(frozen=True)
class WeightGradients:
    microbatch: Microbatch

    def __str__(self) -> str:
        return f"backward {self.microbatch} for the weights"


@dataclass(frozen=True)
class Slices:
    """A piece of an encoder's pass. The first takes the inputs, and the pass itself gives the outputs."""

    whole: Forward | Backward
    slices: range
    gaps: range = range(0)
    """The TP collectives of the next backbone pass during which they run. If empty, they run at once."""

    @property
    def microbatch(self) -> Microbatch:
        return self.whole.microbatch

    def __str__(self) -> str:
        place = f" in gaps {self.gaps[0]} to {self.gaps[-1]}" if self.gaps else ""
        return f"slices {self.slices[0]} to {self.slices[-1]} of {self.whole}{place}"


@dataclass(frozen=True)
class AllToAll:
    """An all-to-all with the backbone of an encoder's outputs, a generator's conditions, or gradients."""

    phase: str
    gradients: bool
    sends: Route
    receives: Route

    @property
    def peers(self) -> list[int]:
        """The ranks that this rank sends to or receives from."""
        return sorted({peer for peer, _ in (*self.sends, *self.receives)})

    def __str__(self) -> str:
        sends = [f"{list(items)} to {peer}" for peer, items in self.sends]
        receives = [f"{list(items)} from {peer}" for peer, items in self.receives]
        payload = "gradients" if self.gradients else "conditions" if self.phase in GENERATORS else "outputs"
        return f"exchange {self.phase} {payload}: {', '.join(sends + receives) or 'nothing'}"


@dataclass(frozen=True)
class SendRecv:
    """A point-to-point transfer of activations or of their gradients. Both ranks post the same one."""

    source: int
    target: int
    phase: str
    members: tuple[int, ...]
    gradients: bool
    stage: int | None = None
    """The stage whose input these are, or None for items' embeddings to or from the backbone."""

    def __str__(self) -> str:
        kind = "rows" if self.stage is None else f"stage {self.stage} inputs"
        text = f"{self.phase}{list(self.members)} {kind} from {self.source} to {self.target}"
        return f"gradients of {text}" if self.gradients else text


@dataclass(frozen=True)
class AllReduceEmbedding:
    """Sum the reduced gradients of the two copies of a tied embedding, at the pipeline's ends."""

    def __str__(self) -> str:
        return "sum tied gradients"


@dataclass(frozen=True)
class AllReduceTensorParallel:
    """Sum the gradients of the weights that several ranks of a TP group replicate, such as norms."""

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
    """Normalize and clip the gradients, and run the optimizer on this rank's shard of these parts."""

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
