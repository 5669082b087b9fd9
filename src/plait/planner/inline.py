"""The sizes of the pieces that a recipe gives by their dimensions."""

from plait.core.parts import AUDIO, BACKBONE, PartSize, projector_of, projector_size, transformer_size
from plait.cost.dimensions import GENERATORS_LIKE
from plait.recipe import BackboneSettings, ImageGeneratorSettings, PieceSettings, TransformerSettings

_VOCABULARY, _TOKENS_JOINED, _QUERIES = 32_000, 4, 64


def backbone_size(piece: BackboneSettings) -> PartSize:
    gated, vocabulary = piece.gated_mlp is not False, piece.vocab or _VOCABULARY
    return _transformer(piece, gated=gated, vocabulary=vocabulary, tied=bool(piece.tied))


def piece_sizes(phase: str, piece: PieceSettings, width: int) -> dict[str, PartSize]:
    """The sizes of an encoder or generator and of its projector, for a backbone of this width."""
    assert phase != BACKBONE
    if isinstance(piece, ImageGeneratorSettings):
        assert piece.like
        size, tokens, condition = GENERATORS_LIKE[piece.like]
        return {
            phase: size,
            projector_of(phase): projector_size(width, condition, (piece.queries or _QUERIES) / tokens),
        }
    assert isinstance(piece, TransformerSettings)
    size = _transformer(piece, gated=bool(piece.gated_mlp), vocabulary=0)
    merge = getattr(piece, "merge", None)
    joined = _TOKENS_JOINED if merge is None else merge if phase == AUDIO else merge**2
    return {phase: size, projector_of(phase): projector_size(size.width * joined, width, 1 / joined)}


def _transformer(piece: TransformerSettings, *, gated: bool, vocabulary: int, tied: bool = False) -> PartSize:
    assert piece.layers and piece.hidden
    ffn = piece.ffn or 4 * piece.hidden
    return transformer_size(
        piece.layers,
        piece.hidden,
        ffn,
        piece.query_heads,
        piece.kv_heads,
        gated=gated,
        vocabulary=vocabulary,
        tied=tied,
    )
