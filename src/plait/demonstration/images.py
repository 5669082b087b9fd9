"""Coloured shapes, in images of varied size."""

import random

from PIL import Image, ImageDraw

COLOURS = {"red": (230, 40, 40), "green": (40, 200, 60), "blue": (60, 90, 250), "yellow": (240, 220, 40)}
SHAPES = ("square", "triangle", "cross", "ring")
TILE, DRAWING = 32, 16
# Most images fit one tile, and a few need five: the skew that unbalances ranks.
_EDGES = (24, 28, 32, 32, 32, 32, 32, 48, 64, 80)


def draw_roughly(colour: str, shape: str, rng: random.Random) -> Image.Image:
    edge = rng.choice(_EDGES)
    image = Image.new("RGB", (edge, round(edge * rng.uniform(0.8, 1))), (rng.randrange(50),) * 3)
    ink = tuple(channel + rng.randint(-30, 5) for channel in COLOURS[colour])
    radius = image.height * rng.uniform(0.32, 0.42)
    x, y = (side * rng.uniform(0.44, 0.56) for side in image.size)
    return _with_shape(image, shape, ink, x, y, radius)


def draw_neatly(colour: str, shape: str) -> Image.Image:
    canvas = Image.new("RGB", (TILE, TILE))
    return _with_shape(canvas, shape, COLOURS[colour], TILE / 2, TILE / 2, 0.38 * TILE).resize(
        (DRAWING, DRAWING)
    )


def _with_shape(
    image: Image.Image, shape: str, ink: tuple[int, ...], x: float, y: float, radius: float
) -> Image.Image:
    box, stroke = (x - radius, y - radius, x + radius, y + radius), round(radius * 0.45)
    pen = ImageDraw.Draw(image)
    if shape == "square":
        pen.rectangle(box, ink)
    elif shape == "triangle":
        pen.polygon([(x, y - radius), (x + radius, y + radius), (x - radius, y + radius)], ink)
    elif shape == "cross":
        pen.line([(x - radius, y), (x + radius, y)], ink, stroke)
        pen.line([(x, y - radius), (x, y + radius)], ink, stroke)
    else:
        pen.ellipse(box, outline=ink, width=stroke)
    return image
