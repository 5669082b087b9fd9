"""Decoding at reduced size gives the items of the full decoding, with nearly its pixels."""

import io

import numpy as np
import pytest
from PIL import ExifTags, Image

from plait.core.sample.conversation import Conversation, ImageSlot, Turn
from plait.core.sample.media_source import Capped
from plait.data.samples import lay_out, payloads
from plait.models.registry import open_model
from plait.recipe import load_recipe
from tests.support.omni import model

SIZES = [(1600, 1200), (333, 1001), (64, 64), (20, 31), (900, 3), (1, 1)]


def slopes(size, file_format, orientation):
    """Each channel slopes another way, so that a tile out of place or turned shows."""
    across, down = np.meshgrid(*((np.arange(side) + 0.5) / side for side in size))
    pixels = np.stack([across, down, across * down], axis=2) * 255
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(pixels.astype(np.uint8)).save(file := io.BytesIO(), file_format, exif=exif, quality=95)
    return file.getvalue()


@pytest.fixture(params=["split", "whole", "siglip", "siglip2"])
def preprocessor(request, tiny, omni):
    section = model(omni, vision=request.param, audio=None)
    if request.param in ("split", "whole"):
        section = {
            "pretrained": str(tiny / "tied"),
            "processor": {"do_image_splitting": request.param == "split"},
        }
    return open_model(
        load_recipe({"model": section, "data": {"path": "."}, "output": "."}).model
    ).preprocessor()


@pytest.mark.parametrize(
    ("file_format", "orientation", "cap"), [("JPEG", 1, 0), ("JPEG", 6, 0), ("JPEG", 8, 3000), ("PNG", 1, 0)]
)
def test_the_same_items_and_nearly_the_same_pixels(preprocessor, file_format, orientation, cap):
    for size in SIZES:
        image = slopes(size, file_format, orientation)
        turns = Turn("user", (ImageSlot(),)), Turn("assistant", ("exit", ImageSlot()))
        row = Conversation(turns, (Capped(image, cap) if cap else image,) * 2)
        wanted = [
            (phase, item) for phase, items in lay_out(row, preprocessor).items.items() for item in items
        ]
        full, reduced = (payloads(row, preprocessor, wanted, reduced=each) for each in (False, True))
        assert [(each.shape, each.dtype) for each in reduced] == [(each.shape, np.uint8) for each in full]
        if min(size) > 10:
            assert max(np.abs(a.astype(int) - b).mean() for a, b in zip(full, reduced, strict=True)) < 3
