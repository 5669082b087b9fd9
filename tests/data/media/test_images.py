import io
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile, ImageOps

from plait.core.errors import RowError
from plait.data.media.images import image_size, load_image
from tests.support.checkout import ROOT

PORTRAITS = ROOT.parent / "shared/data/formats/exif-orientation"
WHITE = (255, 255, 255)


def encoded(image, file_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, file_format, **options)
    return buffer.getvalue()


def noise(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8))


def oriented(orientation, file_format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return encoded(noise(12, 8), file_format, exif=exif)


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(10))
def test_images_are_upright(file_format, orientation):
    source = oriented(orientation, file_format)
    image = load_image(source)
    assert image_size(source) == image.size == ((8, 12) if 5 <= orientation <= 8 else (12, 8))
    assert image.tobytes() == ImageOps.exif_transpose(Image.open(io.BytesIO(source))).tobytes()
    assert image.tobytes() == ImageOps.exif_transpose(image).tobytes()


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_measuring_decodes_nothing(monkeypatch, file_format):
    source = oriented(6, file_format)
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("the image was decoded"))
    assert image_size(source) == (8, 12)


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP"])
def test_damaged_exif_leaves_the_image_as_stored(file_format):
    source = encoded(noise(12, 8), file_format, exif=b"Exif\0\0nonsense")
    assert image_size(source) == load_image(source).size == (12, 8)


@pytest.mark.parametrize(
    ("mode", "colour", "options", "expected"),
    [
        ("RGBA", (9, 9, 9, 0), {}, WHITE),
        ("RGBA", (255, 0, 0, 128), {}, (255, 127, 127)),
        ("LA", (0, 128), {}, (127, 127, 127)),
        ("P", (9, 9, 9), {"transparency": 0}, WHITE),
        ("P", (9, 9, 9), {"file_format": "GIF", "transparency": 0}, WHITE),
        ("RGB", (1, 2, 3), {"transparency": (1, 2, 3)}, WHITE),
        ("L", 7, {"transparency": 7}, WHITE),
        ("1", 1, {}, WHITE),
        ("I;16", 0x8080, {}, (128, 128, 128)),
        ("I;16", 0x8080, {"transparency": 0x8080}, WHITE),
        ("I;16", 0x8080, {"file_format": "TIFF"}, (128, 128, 128)),
        ("I", 0x8080, {"file_format": "PPM"}, (128, 128, 128)),
        ("CMYK", (0, 255, 255, 0), {"file_format": "JPEG"}, (255, 0, 0)),
        ("CMYK", (0, 255, 255, 0), {"file_format": "JPEG", "icc_profile": b"damaged"}, (255, 0, 0)),
    ],
)
def test_every_mode_becomes_rgb_on_white(mode, colour, options, expected):
    image = load_image(encoded(Image.new(mode, (2, 2), colour), **options))
    assert (image.mode, image.getpixel((0, 0))) == ("RGB", expected)


@pytest.mark.parametrize("size", [(1, 1), (3000, 3), (8000, 6000)])
def test_extreme_sizes_load(size):
    source = encoded(Image.new("L", size), "JPEG")
    assert image_size(source) == load_image(source).size == size


@pytest.mark.parametrize("read", [image_size, load_image])
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda path: None, r"does not exist; set data\.media_root"),
        (Path.touch, "is empty"),
        (Path.mkdir, "is a folder"),
        (os.mkfifo, "not a regular file"),
        (lambda path: path.write_text("<html>Not found</html>"), "not an image"),
        (lambda path: path.write_bytes(b"P5 20000 20000 255 "), "too many to decode"),
    ],
)
def test_an_unusable_file_is_rejected_by_name(tmp_path, read, make, reason):
    make(tmp_path / "a.png")
    with pytest.raises(RowError, match=rf"a\.png.*{reason}"):
        read(tmp_path / "a.png")


@pytest.mark.parametrize("name", ["a\0.png", "a\ud83d.png", "a" * 5000], ids=["NUL", "surrogate", "long"])
def test_an_impossible_path_gives_a_short_printable_reason(tmp_path, name):
    with pytest.raises(RowError) as caught:
        image_size(tmp_path / name)
    assert str(caught.value).isprintable()
    assert len(str(caught.value)) < 600


@pytest.mark.parametrize("file_format", ["JPEG", "PNG"])
def test_a_truncated_image_fails_when_decoded(file_format):
    source = encoded(noise(64, 64), file_format)[:-900]
    assert image_size(source) == (64, 64)
    with pytest.raises(RowError, match=r"inline image .* truncated"):
        load_image(source)


def test_values_without_a_range_are_rejected():
    with pytest.raises(RowError, match="no fixed range"):
        load_image(encoded(Image.new("F", (2, 2), 0.5), "TIFF"))


@pytest.mark.skipif(not PORTRAITS.is_dir(), reason="../shared/data/formats is absent")
def test_a_photograph_looks_the_same_in_all_orientations():
    upright, *others = (
        np.asarray(load_image(PORTRAITS / f"Portrait_{number}.jpg").reduce(8), dtype=float)
        for number in range(1, 9)
    )
    assert max(np.abs(other - upright).mean() for other in others) < 3
