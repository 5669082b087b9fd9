"""How many tokens' activations fit beside the weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from plait.core.mesh import Mesh
from plait.core.parts import BACKBONE, ENCODERS, GENERATORS, PHASE_NAMES, PartSize, parts_of
from plait.core.phases import AttentionKernel, Execution
from plait.cost.cluster import MOST_DEVICES, Gpu, OwnKernels
from plait.cost.memory import ELEMENT_BYTES, MemoryModel, TokenBytes, usable_bytes
from plait.planner.layouts import Layouts
from plait.recipe import Layout, Recipe

# Past these sizes a microbatch multiplies no faster, and only takes more memory.
AMPLE_TOKENS = {"cpu": 1024, "cuda": 16384}
LEAST_TOKENS = 256
# Of the memory beside the weights: the share for one microbatch, and for activations that wait.
_MICROBATCH_SHARE, _HELD_SHARE = 0.3, 0.4
# Of what the backbone's microbatches leave, where that is less.
_HELD_SHARE_OF_REST = 0.6
# Of what one microbatch leaves, where a rank holds no other and each block's activations have been counted.
_HELD_SHARE_IF_FLAT = 0.85
# A joined pass holds no more activations than its pieces, but its backward pass needs more room.
_MOST_JOINED = 4


def moments(recipe: Recipe) -> int:
    return 2 if recipe.train.optimizer == "adamw" else 0


def held_bytes(spare: float, backbones: float) -> float:
    """The bytes for encoder activations, given those that the weights leave and the backbone takes."""
    return min(_HELD_SHARE * spare, _HELD_SHARE_OF_REST * (spare - backbones))


def in_flight(backbone: Layout) -> float:
    """The microbatches that a pipeline's first device holds, counted as if each had all the blocks."""
    if backbone.virtual_stages == 1:
        return 1
    return 1 + (backbone.pp - 1) / (backbone.pp * backbone.virtual_stages)


class Held(NamedTuple):
    """A `Phase`'s `held_tokens` and `displaced_tokens`."""

    tokens: int
    displaced: float = 0.0


@dataclass(frozen=True)
class Budgets:
    recipe: Recipe
    sizes: Mapping[str, PartSize]
    gpu: Gpu

    @property
    def element_bytes(self) -> int:
        """An open precision counts as fp32."""
        return ELEMENT_BYTES.get(self.recipe.train.precision, ELEMENT_BYTES["fp32"])

    @cached_property
    def execution(self) -> Execution | None:
        if not isinstance(self.gpu.kernels, OwnKernels):
            return None
        attention = {name: self._attention(name) for name in PHASE_NAMES if name in self.sizes}
        return Execution(self.recipe.parallel.compiles(self.gpu.kind), attention)

    def _attention(self, phase: str) -> AttentionKernel:
        """Away from the device, `auto` is what a profile found there, or else what every GPU has."""
        named = self.recipe.parallel.attention
        if self.gpu.chosen_attention:
            return self.gpu.chosen_attention.get(phase, "fa2")
        if named == "auto":
            return self.gpu.measured_attention.get(phase, "fa2")
        return "fa2" if named == "triton" and self.sizes[phase].causal else named

    @cached_property
    def trainable(self) -> list[str]:
        return [part for part in self.sizes if part not in self.recipe.model.frozen]

    @cached_property
    def _memory(self) -> MemoryModel:
        return MemoryModel(self.element_bytes, moments(self.recipe), self.execution)

    def _parts(self, phase: str) -> dict[str, PartSize]:
        return {part: self.sizes[part] for part in parts_of(phase)}

    def state_bytes(self, phase: str, layout: Layout) -> float:
        """A phase's state on one of its devices, with the stages taken as equal."""
        mesh = Mesh(pp=layout.pp, dp=layout.dp or 1, tp=layout.tp)
        sharded = layout.sharding == "full" and mesh.dp > 1
        return self._memory.state_bytes(phase, [self._parts(phase)], self.trainable, mesh, sharded=sharded)

    def least_state_bytes(self) -> float:
        """The least state of all devices together, which is every weight and gradient once."""
        return sum(self.state_bytes(name, Layout(MOST_DEVICES)) for name in PHASE_NAMES if name in self.sizes)

    def token_bytes(self, phase: str, layout: Layout) -> TokenBytes:
        """A token's activations in all of a phase's stages. They are never zero, so they can divide."""
        sequence_parallel, recompute = layout.sequence_parallel is not False, layout.recompute or "none"
        kept, working = self._memory.token_bytes(
            phase, self._parts(phase), self.trainable, layout.tp, sequence_parallel, recompute
        )
        return TokenBytes(max(kept, self.element_bytes), working)

    def microbatch_tokens(self, layouts: Layouts) -> int:
        widest = max(sum(self.token_bytes(name, layout)) for name, layout in layouts.items())
        fitting = int(_MICROBATCH_SHARE * self._spare(layouts) / widest)
        # A pipeline needs several microbatches for each of its stages to keep them all busy.
        return max(LEAST_TOKENS, min(fitting, AMPLE_TOKENS[self.gpu.kind] // min(layouts[BACKBONE].pp, 4)))

    def held(self, phase: str, layouts: Layouts, tokens: int, longest: int) -> Held:
        """The backbone's microbatches have so many `tokens`, and a typical step's largest the `longest`."""
        # Encoders wait for the backbone's gradients, and the backbone waits for a generator's.
        drawing = any(name in layouts for name in GENERATORS)
        waiting = sum(name in layouts for name in ENCODERS)
        spare = self._spare(layouts)
        backbone = layouts[BACKBONE]
        kept, working = self.token_bytes(BACKBONE, backbone)
        own = self.token_bytes(phase, layouts[phase]).kept / layouts[phase].pp
        if self.execution and not (drawing or self.recipe.parallel.is_pipelined):
            per_byte = _HELD_SHARE_IF_FLAT / (own * max(1, waiting))
            return Held(int(per_byte * (spare - tokens * (kept + working))), per_byte * (kept + working))
        room = held_bytes(
            spare, longest * (kept * (in_flight(backbone) + 2 * drawing / backbone.pp) + working)
        )
        room /= max(1, waiting + (drawing and backbone.pp == 1))
        return Held(int(room / own))

    def joined_tokens(self, microbatch_tokens: int) -> int:
        """A GPU finishes a small encoder's pass sooner than the host can launch it."""
        return min(_MOST_JOINED * microbatch_tokens, AMPLE_TOKENS["cuda"]) if self.gpu.kind == "cuda" else 0

    def _spare(self, layouts: Layouts) -> float:
        placement = self.recipe.parallel.settled_strategy.placement
        states = {name: self.state_bytes(name, layouts[name]) for name in layouts}
        if placement == "separate":
            return usable_bytes(self.gpu.memory) - max(states.values())
        if placement == "chained":
            states = {name: each * layouts[name].pp / layouts[BACKBONE].pp for name, each in states.items()}
        return usable_bytes(self.gpu.memory) - sum(states.values())
