"""Image files as upright RGB pixels, and their sizes without decoding them."""

import io
import math
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin, UnidentifiedImageError

from plait.core.sample.media_source import Capped, MediaSource, unsized
from plait.core.sample.sizing import capped_size
from plait.data import limits
from plait.data.media.opening import open_media, rejecting, unreadable

_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)
# As a share of each wanted side. Half of a 12-megapixel photo is 2,000 pixels, just short of a usual 2,048.
_LEAST_DETAIL = 0.9


def image_size(source: MediaSource) -> tuple[int, int]:
    """The upright (width, height), from the header alone."""
    with _opened(source) as image:
        size = _upright_size(image)
    return capped_size(size, cap_of(source))


def cap_of(source: MediaSource) -> int | None:
    """The recipe's `data.image.max_pixels`."""
    return whole.max_pixels if isinstance(whole := unsized(source), Capped) else None


def load_image(source: MediaSource, scaled: tuple[int, int] | None = None) -> Image.Image:
    """The first frame in RGB, upright, on white. Its size is `scaled`, or else `image_size(source)`."""
    with _opened(source) as image:
        size, orientation = _upright_size(image), _orientation(image)
        wanted = capped_size(size, cap_of(source))
        if scaled:
            width, height = (math.ceil(_LEAST_DETAIL * side) for side in scaled)
            # A JPEG's decoder can halve it up to three times, for far less work than decoding it whole.
            image.draft(None, (height, width) if orientation in _SIDEWAYS else (width, height))
            size, wanted = _upright_size(image), scaled
        image.load()
        rgb = _to_rgb(image)
        # Pillow turns a TIFF upright itself.
        if orientation in _TO_UPRIGHT and image.format != "TIFF":
            rgb = rgb.transpose(_TO_UPRIGHT[orientation])
        if rgb.size != size:
            raise ValueError(f"its header promises {size} pixels but it holds {rgb.size}")
        if wanted != size:
            rgb = rgb.resize(wanted, Image.Resampling.BICUBIC, reducing_gap=2.0 if scaled else None)
        # Stale metadata would make a later step rotate or mask the image again.
        rgb.info = {}
        return rgb


@contextmanager
def _opened(source: MediaSource) -> Iterator[Image.Image]:
    with rejecting("image", source, _problem), open_media(source) as stream, warnings.catch_warnings():
        # Pillow warns of large images and odd metadata, which would flood a run's output.
        warnings.filterwarnings("ignore", module=r"PIL\.")
        with Image.open(stream) as image:
            if image.format == "EPS":
                raise ValueError("it is a PostScript program; convert it to PNG")
            if image.width * image.height > limits.PIXELS:
                raise Image.DecompressionBombError
            yield image


def _problem(error: Exception) -> str:
    if isinstance(error, UnidentifiedImageError):
        return "is not an image in a known format, or its header is damaged"
    if isinstance(error, Image.DecompressionBombError):
        return f"has more than {limits.PIXELS:,} pixels, too many to decode safely"
    return unreadable(error)  # Pillow's decoders raise many types for damaged files.


def _orientation(image: Image.Image) -> int:
    """Viewers show an image with damaged EXIF as it is stored, and so do we."""
    with suppress(SyntaxError, ValueError, TypeError, OSError, struct.error):
        # PNG's own getexif decodes the whole image to look for metadata behind the pixels.
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    return 1


def _upright_size(image: Image.Image) -> tuple[int, int]:
    width, height = image.size
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        # Whether a TIFF's `size` is already upright depends on Pillow's version.
        width, height = image.tag_v2[ExifTags.Base.ImageWidth], image.tag_v2[ExifTags.Base.ImageLength]
    return (height, width) if _orientation(image) in _SIDEWAYS else (width, height)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        image = _from_16_bit_grey(image)
    elif image.mode in ("I", "F"):
        raise ValueError("its signed or 32-bit values have no fixed range; save it with 8 or 16 bits")
    elif image.mode == "CMYK":
        return _from_cmyk(image)
    if not image.has_transparency_data:
        return image.convert("RGB")
    rgba = image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(rgba, mask=rgba)
    return white


def _from_16_bit_grey(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which leaves nearly everything white."""
    values = np.asarray(image)
    grey = (values >> 8).astype(np.uint8)
    if (transparent := image.info.get("transparency")) is not None:
        grey[values == transparent] = 255
    return Image.fromarray(grey)


def _from_cmyk(image: Image.Image) -> Image.Image:
    """Converts by the embedded profile if there is a sound one, since the plain formula oversaturates."""
    if profile := image.info.get("icc_profile"):
        from PIL import ImageCms

        with suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            if rgb := ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB"):
                return rgb
    return image.convert("RGB")
