"""The boxes that a row gives apart from its text, and the ways in which models write them."""

from dataclasses import dataclass

Window = tuple[float, float, float, float]
"""A left, top, right and bottom, as shares of an image's sides. Padding lies outside 0 to 1."""
WHOLE: Window = (0, 0, 1, 1)


@dataclass(frozen=True)
class Box:
    corners: tuple[float, ...]
    """(x1, y1, x2, y2), or the (x, y) of a point."""
    image: int
    scale: int | None
    """What its image's right and bottom edges count as. None is the upright file's pixels."""


@dataclass(frozen=True)
class Objects:
    """What fills a conversation's <ref-object> and <bbox> tags, in order, once the model is known."""

    names: tuple[str, ...]
    boxes: tuple[Box, ...]


@dataclass(frozen=True)
class BoxConvention:
    """How a model was taught to write boxes. The defaults serve one that was taught none."""

    scale: int | None = 1000
    """What the right and bottom edges count as. None is pixels, at the preprocessor's `scaled_size`."""
    decimals: int | None = None
    """None writes whole numbers."""
    box: str = "({},{}),({},{})"
    point: str = "({},{})"
    around_box: tuple[str, str] = ("", "")
    around_name: tuple[str, str] = ("", "")
