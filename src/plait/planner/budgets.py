"""How many tokens' activations fit beside the weights."""

from collections.abc import Mapping
from dataclasses import dataclass

from plait.core.parts import BACKBONE, ENCODERS, GENERATORS, PartSize, parts_of
from plait.cost.cluster import GPUS, Cluster, Gpu, Kernels
from plait.cost.memory import bytes_per_weight, numbers_per_token
from plait.planner.layouts import Layouts
from plait.recipe import Layout, Recipe

PROCESS_BYTES = 2**30
NUMBER_BYTES = {"fp32": 4, "bf16": 2}
# Past these sizes a microbatch multiplies no faster, and only takes more memory.
_AMPLE_TOKENS = {"cpu": 1024, "cuda": 16384}
_LEAST_TOKENS = 256
# PyTorch's CPU attention reaches about a third of the matmul rate on samples of a few hundred tokens.
_TYPICAL = {"cuda": GPUS["h100"], "cpu": Gpu(1e11, 0, 2e10, 2e9, 1e9, Kernels(matmul=0.6, attention=0.2))}
# Of the memory beside the weights: the share for one microbatch, and for activations that wait.
_MICROBATCH_SHARE, _HELD_SHARE = 0.3, 0.4


@dataclass(frozen=True)
class Devices:
    kind: str
    """`cpu` or `cuda`."""
    memory: int
    """Bytes that the one with the least can use."""
    node_of_rank: tuple[int, ...]
    gpu: Gpu | None = None

    @property
    def cluster(self) -> Cluster:
        """Where its rates are not known, typical ones. They decide who gets what work, and when."""
        return Cluster(self.gpu or _TYPICAL[self.kind], self.node_of_rank)

    def __len__(self) -> int:
        return len(self.node_of_rank)


def state_bytes(recipe: Recipe, sizes: Mapping[str, PartSize], layouts: Layouts) -> float:
    """On a device, with the stages taken as equal. An open precision counts as fp32."""
    total, depth, number_bytes = 0.0, layouts[BACKBONE].pp, NUMBER_BYTES.get(recipe.train.precision, 4)
    for phase, layout in layouts.items():
        for part in parts_of(phase):
            size, replicas, own = sizes[part], layout.dp or 1, part == phase
            sharded = own and layout.sharding == "full" and replicas > 1
            each = bytes_per_weight(
                number_bytes,
                replicas,
                -(-size.blocks // depth),
                learns=part not in recipe.model.freeze,
                sharded=sharded,
            )
            total += size.parameters * each / (layout.tp if own else 1)
    return total / depth


def _token_numbers(size: PartSize, layout: Layout) -> tuple[float, float]:
    return numbers_per_token(size, layout.tp, bool(layout.sequence_parallel), layout.recompute)


def microbatch_tokens(
    recipe: Recipe, sizes: Mapping[str, PartSize], devices: Devices, layouts: Layouts
) -> int:
    """A pipeline's first device holds a microbatch for each stage, so as much as one whole."""
    widest = max(sum(_token_numbers(sizes[name], layout)) for name, layout in layouts.items())
    fitting = _tokens_within(_MICROBATCH_SHARE, widest, recipe, sizes, devices, layouts)
    # A pipeline needs several microbatches for each of its stages to keep them all busy.
    return max(_LEAST_TOKENS, min(fitting, _AMPLE_TOKENS[devices.kind] // min(layouts[BACKBONE].pp, 4)))


def held_tokens(
    recipe: Recipe, sizes: Mapping[str, PartSize], devices: Devices, layouts: Layouts, phase: str
) -> int:
    # Encoders wait for the backbone's gradients, and the backbone waits for a generator's.
    waiting = sum(name in sizes for name in ENCODERS) + any(name in sizes for name in GENERATORS)
    frozen_encoder = phase in ENCODERS and phase in recipe.model.freeze
    width = sum(sizes[part].activation_width for part in parts_of(phase) if part != phase) + (
        0 if frozen_encoder else _token_numbers(sizes[phase], layouts[phase])[0]
    )
    return _tokens_within(_HELD_SHARE / max(1, waiting), width, recipe, sizes, devices, layouts)


def _tokens_within(
    share: float,
    width: float,
    recipe: Recipe,
    sizes: Mapping[str, PartSize],
    devices: Devices,
    layouts: Layouts,
) -> int:
    spare = devices.memory - state_bytes(recipe, sizes, layouts) - PROCESS_BYTES
    return int(share * spare / (max(width, 1) * NUMBER_BYTES[recipe.train.precision]))
