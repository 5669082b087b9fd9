"""The names of a model's parts, and their sizes."""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self

BACKBONE = "backbone"
VISION = "vision"
AUDIO = "audio"
IMAGE_GENERATOR = "image_generator"

ENCODERS = (VISION, AUDIO)
GENERATORS = (IMAGE_GENERATOR,)
# A projector runs with its encoder or generator, so it has no phase of its own.
PHASE_NAMES = (*ENCODERS, BACKBONE, *GENERATORS)


def projector_of(phase: str) -> str:
    return f"{phase}_projector"


def parts_of(phase: str) -> tuple[str, ...]:
    """A phase's parts, in the order in which they run."""
    if phase == BACKBONE:
        return (BACKBONE,)
    return (projector_of(phase), phase) if phase in GENERATORS else (phase, projector_of(phase))


def upstream_of(phase: str) -> tuple[str, ...]:
    """The parts whose gradients pass through a phase."""
    earlier = () if phase in ENCODERS else ENCODERS if phase == BACKBONE else (*ENCODERS, BACKBONE)
    return tuple(part for name in earlier for part in parts_of(name))


def phase_of(part: str) -> str:
    return part.removesuffix(projector_of(""))


PART_NAMES = tuple(part for phase in PHASE_NAMES for part in parts_of(phase))
# The Linears in an encoder's block. A decoder's MLP also has a gate.
_MATRICES = 6


@dataclass(frozen=True)
class BlockStyle:
    """The operators between a transformer block's matmuls. The defaults are a plain ViT's."""

    norm: Literal["layer_norm", "rms_norm"] = "layer_norm"
    activation: Literal["gelu", "quick_gelu", "gated"] = "gelu"
    rotation: Literal["rotary", "fp32_rotary"] | None = None
    biases: bool = True
    fused_qkv: bool = False
    norms: int = 2
    normalizes_heads: bool = False
    """Whether its queries and keys have norms too."""


LLAMA_STYLE = BlockStyle("rms_norm", "gated", "rotary", biases=False)


@dataclass(frozen=True)
class PartSize:
    """What decides a part's cost. "Weights" count the matrix elements that multiply each token."""

    parameters: int
    """The parameter count, which decides memory. The weights below decide time."""
    block_weights: int
    stem_weights: int = 0
    head_weights: int = 0
    """The weights that only supervised tokens pass through, such as the LM head."""
    fixed_weights: int = 0
    """The weights that no gradient ever reaches or passes through, such as a generator's VAE."""
    blocks: int = 1
    """The number of blocks, which bounds the number of pipeline stages."""
    matrices: int = 4
    """The number of matmuls and convolutions in a block."""
    width: int = 0
    """The hidden size."""
    deepstack: tuple[range, ...] = ()
    """For each deepstack feature, which has the hidden size too, the blocks that it must be carried to.

    A backbone's deepstack features come from an encoder, whose output is wider by as many.
    """
    vocabulary: int = 0
    """The number of parameters in the embedding, and again in the LM head."""
    tied: bool = False
    """Whether the embedding and the LM head are one matrix."""
    attention_width: int = 0
    """The width of all query heads, summed over blocks."""
    heads: int = 1
    num_kv_heads: int = 1
    """The KV heads in each block. A part with a single head has no tensor parallelism."""
    causal: bool = False
    fused_attention: bool = True
    """Whether attention is one kernel. If not, all scores pass through memory, masked ones too."""
    activation_width: int = 0
    """The elements per token that are saved for the backward pass, summed over blocks."""
    longest: int | None = None
    """The most tokens in a sample, where more would change what its neighbours compute."""
    adapted: float = 0.0
    """The share of the blocks' weights that are adapters'. With any, nothing else is trainable."""
    new_rows: int = 0
    """The number of parameters in new tokens' embeddings, in a backbone that is otherwise frozen."""
    style: BlockStyle | None = None
    """None means Llama's style in a causal part, and a plain ViT's in any other."""

    @property
    def block_style(self) -> BlockStyle:
        return self.style or (LLAMA_STYLE if self.causal else BlockStyle())

    @property
    def trainable_parameters(self) -> float:
        """The number of parameters that get a gradient, unless the part is frozen."""
        if not self.adapted:
            return self.new_rows or self.parameters
        return self.adapted * (self.block_weights if self.width else self.parameters)

    def trainable_shares(self, trainable: bool) -> tuple[float, float]:
        """The shares that get a gradient: of the blocks' weights, and of the stem's and the head's."""
        if not trainable:
            return 0.0, 0.0
        return (self.adapted, 0.0) if self.adapted or self.new_rows else (1.0, 1.0)

    def with_adapters(self, rank: int, kinds: int | None) -> Self:
        """Estimate the size with LoRA on `kinds` of a block's matrices, or on all of them."""
        if self.width:
            count = _MATRICES + 1 if self.causal else _MATRICES
            # One side of each matrix is the hidden size.
            sides = count * self.blocks * self.width + self.block_weights / self.width
            growth = rank * sides / max(1, self.block_weights) * min(1.0, (kinds or count) / count)
        else:
            growth = 2 * rank / math.sqrt(self.parameters / (self.blocks * self.matrices))
        return replace(
            self,
            parameters=self.parameters
            + round(growth * (self.block_weights if self.width else self.parameters)),
            block_weights=round(self.block_weights * (1 + growth)),
            adapted=growth / (1 + growth),
        )

    def splits_over(self, tp: int) -> bool:
        """Each rank takes whole heads. Where there are fewer KV heads than ranks, neighbours share one."""
        return self.heads % tp == 0 and (self.num_kv_heads % tp == 0 or tp % self.num_kv_heads == 0)

    def of_blocks(self, blocks: range) -> Self:
        """The size of the pipeline stage that has these blocks."""
        first, last = blocks.start == 0, blocks.stop == self.blocks

        def share(total: int) -> int:
            return total * blocks.stop // self.blocks - total * blocks.start // self.blocks

        embeddings = int(first or last) if self.tied else int(first) + int(last)
        in_embeddings = self.vocabulary if self.tied else 2 * self.vocabulary
        return replace(
            self,
            parameters=share(self.parameters - in_embeddings) + self.vocabulary * embeddings,
            stem_weights=self.stem_weights if first else 0,
            block_weights=share(self.block_weights),
            head_weights=self.head_weights if last else 0,
            blocks=len(blocks),
            attention_width=share(self.attention_width),
            activation_width=share(self.activation_width),
        )


def transformer_size(
    layers: int,
    hidden: int,
    ffn: int,
    heads: int,
    num_kv_heads: int | None = None,
    *,
    gated: bool = False,
    vocabulary: int = 0,
    tied: bool = False,
    head_dim: int | None = None,
    stem_weights: int = 0,
) -> PartSize:
    """Size an encoder, or with a `vocabulary` a causal backbone. A `gated` MLP has three matrices."""
    num_kv_heads, queries = num_kv_heads or heads, heads * head_dim if head_dim else hidden
    keys, embedding = queries * num_kv_heads // heads, vocabulary * hidden
    weights = layers * hidden * (2 * queries + 2 * keys + (3 if gated else 2) * ffn)
    saved = 6 * hidden + 2 * keys + (3 * queries + 4 * ffn if gated else 2 * ffn)
    return PartSize(
        parameters=stem_weights + weights + (1 if tied else 2) * embedding,
        stem_weights=stem_weights,
        block_weights=weights,
        head_weights=embedding,
        blocks=layers,
        width=hidden,
        vocabulary=embedding,
        tied=tied,
        attention_width=layers * queries,
        heads=heads,
        num_kv_heads=num_kv_heads,
        causal=bool(vocabulary),
        activation_width=layers * saved,
        style=None if gated == bool(vocabulary) else BlockStyle(activation="gated" if gated else "gelu"),
    )


def projector_size(inputs: int, outputs: int, rows_per_token: float) -> PartSize:
    """Size a two-layer MLP that runs `rows_per_token` times for each token of its encoder or generator."""
    return PartSize(
        parameters=(inputs + outputs + 2) * outputs,
        stem_weights=round(rows_per_token * inputs * outputs),
        block_weights=round(rows_per_token * outputs**2),
        activation_width=round(rows_per_token * 2 * (inputs + outputs)),
    )
