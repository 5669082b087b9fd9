"""The sizes of parts that are known only by their dimensions."""

from plait.core.parts import BlockStyle, PartSize


def transformer(
    layers: int,
    hidden: int,
    ffn: int,
    heads: int,
    num_kv_heads: int | None = None,
    *,
    gated: bool = False,
    vocabulary: int = 0,
) -> PartSize:
    """With a `vocabulary` it is a causal backbone with an untied head. A `gated` MLP has three matrices."""
    num_kv_heads = num_kv_heads or heads
    keys = hidden * num_kv_heads // heads
    weights, embedding = layers * hidden * (2 * hidden + 2 * keys + (2 + gated) * ffn), vocabulary * hidden
    return PartSize(
        weights + 2 * embedding,
        weights,
        head_weights=embedding,
        blocks=layers,
        width=hidden,
        vocabulary=embedding,
        attention_width=layers * hidden,
        heads=heads,
        num_kv_heads=num_kv_heads,
        causal=bool(vocabulary),
        activation_width=layers * ((9 if gated else 6) * hidden + 2 * keys + (4 if gated else 2) * ffn),
        style=None if gated == bool(vocabulary) else BlockStyle(activation="gated" if gated else "gelu"),
    )


def _stable_diffusion(parameters: int, unet_weights: int) -> PartSize:
    return PartSize(
        parameters, unet_weights, fixed_weights=136_310_848, matrices=282, activation_width=85_346
    )


GENERATORS_LIKE = {
    "stable-diffusion-1": (_stable_diffusion(943_174_827, 97_921_680), 4096, 768),
    "stable-diffusion-2": (_stable_diffusion(949_564_587, 98_021_520), 4096, 1024),
}
"""Each one's size, tokens and condition width, as `models.diffusion` counts them from its configs."""
