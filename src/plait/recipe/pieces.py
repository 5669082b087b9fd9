"""The keys of a composed model's pieces: its pretrained backbone, encoders and generators.

A setting left at None keeps what an earlier stage saved, or else takes its default. The model code
resolves it, since only that knows the earlier stage.
"""

from dataclasses import dataclass, fields
from typing import Annotated, Literal

from plait.core.parts import AUDIO, BACKBONE, IMAGE_GENERATOR, VISION
from plait.recipe.constraints import Count, NonNegative, Origin, Range, Share

Dimension = Annotated[int, Range(least=1, most=2**22)]
PIECE_KEYS = {
    BACKBONE: "model.backbone",
    VISION: "model.encoders.vision",
    AUDIO: "model.encoders.audio",
    IMAGE_GENERATOR: "model.generators.image",
}


@dataclass(frozen=True)
class PieceSettings:
    """What every piece has. A recipe may write a piece as its `pretrained` alone."""

    pretrained: Origin | None = None
    """A hub name, or the absolute path of a folder. None keeps the piece in `model.pretrained`."""

    @property
    def dimensions(self) -> list[str]:
        """The keys that describe it in place of a checkpoint, which serves only to plan and simulate."""
        return [name for name in DIMENSIONS if getattr(self, name, None) is not None]

    @property
    def is_inline(self) -> bool:
        return bool(self.dimensions)


@dataclass(frozen=True)
class TransformerSettings(PieceSettings):
    layers: Annotated[int, Range(least=1, most=1024)] | None = None
    hidden: Dimension | None = None
    ffn: Dimension | None = None
    heads: Dimension | None = None
    kv_heads: Dimension | None = None
    gated_mlp: bool | None = None

    @property
    def query_heads(self) -> int:
        """By default heads are 128 wide if their count is then a multiple of 8, or else at most 16."""
        assert self.hidden
        fitting = (count for count in (16, 8, 4, 2) if self.hidden % count == 0 and self.hidden >= 64 * count)
        return self.heads or (self.hidden // 128 if self.hidden % 1024 == 0 else next(fitting, 1))


@dataclass(frozen=True)
class BackboneSettings(TransformerSettings):
    """The language model."""

    vocab: Dimension | None = None
    tied: bool | None = None


@dataclass(frozen=True)
class VisionSettings(TransformerSettings):
    """The image encoder and its projector."""

    merge: Count | None = None
    """The tokens that are merged along each side. The default is 2."""
    max_tiles: Count | None = None
    """Tiles per image, for an encoder of fixed size. The default is 4."""
    max_patches: Count | None = None
    """Patches per image, for SigLIP 2 at native resolution. The default is 1024."""
    min_patches: Count | None = None
    """SigLIP 2 enlarges an image with fewer patches. The default is the encoder's own, usually 256."""


@dataclass(frozen=True)
class AudioSettings(TransformerSettings):
    """The audio encoder and its projector."""

    merge: Count | None = None
    """The neighbouring tokens that are merged into one. The default is 4."""
    pad: bool | None = None
    """Whether Whisper's windows are [padded to 30 s](models.md#pieces), as in its training. The default is
    `true`.
    """


@dataclass(frozen=True)
class ImageGeneratorSettings(PieceSettings):
    """The diffusion pipeline and its projector."""

    loss_weight: NonNegative | None = None
    """The weight of its loss beside the text loss. The default is 1.0."""
    queries: Count | None = None
    """Query tokens per image. The default is 64."""
    size: Count | None = None
    """The side of a generated image, in pixels. The default is the pipeline's own."""
    condition_dropout: Share | None = None
    """The share of images trained without their condition, for guidance. The default is 0.1."""
    like: Literal["stable-diffusion-1", "stable-diffusion-2"] | None = None
    """A known pipeline whose dimensions, at 512 pixels, are used in place of `pretrained`."""


DIMENSIONS = [*(field.name for field in fields(BackboneSettings) if field.name != "pretrained"), "like"]


@dataclass(frozen=True)
class EncoderSettings:
    """What the model reads besides text."""

    vision: VisionSettings | None = None
    """An image encoder."""
    audio: AudioSettings | None = None
    """An audio encoder."""


@dataclass(frozen=True)
class GeneratorSettings:
    """What the model makes besides text."""

    image: ImageGeneratorSettings | None = None
    """A diffusion pipeline."""
