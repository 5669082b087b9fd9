"""The sizes of the image generators that a recipe can name without giving their files."""

from plait.core.parts import PartSize


def _stable_diffusion(parameters: int, unet_weights: int) -> PartSize:
    return PartSize(
        parameters, unet_weights, fixed_weights=136_310_848, matrices=282, activation_width=85_346
    )


GENERATORS_LIKE = {
    "stable-diffusion-1": (_stable_diffusion(943_174_827, 97_921_680), 4096, 768),
    "stable-diffusion-2": (_stable_diffusion(949_564_587, 98_021_520), 4096, 1024),
}
"""Each one's size, tokens and condition width, as `models.diffusion` counts them from its configs."""
