"""How pictures are cut, checked against the stock processors and whole stock models."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from plait.models.encoders.joining import join_squares
from plait.models.encoders.naflex import native_grid
from plait.models.encoders.tiles import tile_grid
from tests.support.models.backbones import item_inputs
from tests.support.models.encoders import VISION_KINDS, noise, opened, save_encoder

PROCESSORS = {"siglip": "Siglip", "siglip2": "Siglip2", "clip": "CLIP", "vit": "ViT"}


@pytest.mark.parametrize(
    ("size", "max_tiles", "grid"),
    [
        ((1, 1), 4, (1, 1)),
        ((335, 335), 4, (1, 1)),
        ((336, 336), 4, (2, 2)),
        ((335, 20), 4, (1, 1)),
        ((640, 480), 4, (2, 2)),
        ((1920, 1080), 4, (2, 1)),
        ((1920, 1080), 12, (4, 2)),
        ((3000, 3), 4, (4, 1)),
        ((3, 3000), 4, (1, 4)),
        ((448, 448), 100, (2, 2)),
        ((4000, 3000), 1, (1, 1)),
    ],
    ids=str,
)
def test_the_grid_is_the_closest_to_the_aspect(size, max_tiles, grid):
    assert tile_grid(*size, 224, max_tiles) == grid


def test_tiles_come_in_reading_order_and_then_the_overview(tmp_path):
    encoder, _ = opened("vit", save_encoder("vit", tmp_path), max_tiles=6)
    image = noise((48, 32))
    expected = [image.crop((x, y, x + 16, y + 16)) for y in (0, 16) for x in (0, 16, 32)]
    expected.append(image.resize((16, 16), Image.Resampling.BICUBIC))
    np.testing.assert_array_equal(encoder.cut(image), np.stack(expected).transpose(0, 3, 1, 2))


def test_a_row_is_a_square_of_neighbours_with_zeros_past_the_edge():
    rows = join_squares(torch.arange(1, 10).view(1, 3, 3, 1), merge=2)
    assert rows.tolist() == [[1, 2, 4, 5], [3, 0, 6, 0], [7, 8, 0, 0], [9, 0, 0, 0]]


def test_a_native_grid_keeps_size_and_aspect_within_its_limit():
    assert native_grid(320, 64, 32, 256) == (10, 2)
    assert native_grid(4000, 3000, 32, 256) == (17, 13)
    assert native_grid(3, 30_000, 32, 256) == (1, 256)
    for width, height, limit in np.random.default_rng(0).integers(1, (5000, 5000, 300), (2000, 3)).tolist():
        across, down = native_grid(width, height, 32, limit)
        assert 1 <= across * down <= limit
        assert across <= width / 32 + 1 and down <= height / 32 + 1


@pytest.mark.parametrize("kind", VISION_KINDS)
def test_rows_are_the_whole_stock_models_patch_states(kind, tmp_path):
    encoder, origin = opened(kind, save_encoder(kind, tmp_path), merge=1)
    processor = getattr(transformers, f"{PROCESSORS.get(kind, 'Bit')}ImageProcessorPil").from_pretrained(
        tmp_path
    )
    whole = transformers.AutoModel.from_pretrained(tmp_path)
    if kind == "siglip2":
        image = noise((24, 12))
        inputs = dict(processor(image, max_num_patches=18, return_tensors="pt"))
    else:
        image = noise((21, 21))
        inputs = dict(processor(image, return_tensors="pt"))
    expected = getattr(whole, "vision_model", whole)(**inputs).last_hidden_state[0]
    (item,) = encoder.cut(image)
    rows = encoder.features(encoder.lazy_model(origin).filled(), torch.from_numpy(item))
    assert len(rows) == item[0].size // 16
    torch.testing.assert_close(rows, expected[-len(rows) :], atol=1e-4, rtol=0)


@pytest.mark.parametrize("size", [(5, 5), (12, 7), (3, 20), (9, 13)])
def test_a_small_picture_fills_the_patches_that_naflex_was_trained_on(size, tmp_path):
    encoder, _ = opened("siglip2", save_encoder("siglip2", tmp_path), merge=1)
    processor = transformers.Siglip2ImageProcessorPil.from_pretrained(tmp_path)
    expected = processor(noise(size), max_num_patches=16)["spatial_shapes"][0]
    assert encoder.grid_of(encoder.cut(noise(size))[0]) == tuple(expected)


@pytest.mark.parametrize(("least", "most"), [(16, 1024), (256, 256), (256, 300), (256, 40)])
def test_a_picture_of_its_scaled_size_is_not_scaled_again(least, most, tmp_path):
    encoder, _ = opened("siglip2", save_encoder("siglip2", tmp_path), min_patches=least, max_patches=most)
    for size in [(1, 1), (3000, 1), *np.random.default_rng(0).integers(1, 200, (1000, 2)).tolist()]:
        assert encoder.scaled_size(encoder.scaled_size(size)) == encoder.scaled_size(size)
        assert encoder.measure(size)[0][0] <= most


def test_a_tile_that_the_patch_does_not_divide_loses_its_margin_as_in_the_stock_model(tmp_path):
    config = transformers.AutoConfig.from_pretrained(save_encoder("siglip", tmp_path))
    config.vision_config.image_size = 18
    config.save_pretrained(tmp_path)
    encoder, origin = opened("siglip", tmp_path)
    module, item = encoder.lazy_model(origin).filled(), torch.from_numpy(encoder.cut(noise((18, 18)))[0])
    expected = encoder.features(module, item)
    torch.testing.assert_close(encoder.part(module)(item_inputs([item])), expected)
