"""Drawn parcel labels, whose shape says which dock a parcel goes to. No model can guess the rule."""

import random
from typing import Any

from PIL import Image, ImageColor, ImageDraw

QUESTION = "Which dock does this parcel go to: north, south, east or west?"
DOCKS = {"circle": "north", "square": "south", "triangle": "east", "cross": "west"}
_SIZE = 128


def draw(shape: str, seed: int = 0) -> Image.Image:
    """The seed decides the colours, the size and the place."""
    choose = random.Random(seed)
    paper, ink = (ImageColor.getrgb(f"hsl({choose.randrange(360)}, 70%, {light}%)") for light in (92, 35))
    pen = ImageDraw.Draw(image := Image.new("RGB", (_SIZE, _SIZE), paper))
    radius = choose.randint(24, 48)
    x, y = (choose.randint(radius + 4, _SIZE - radius - 4) for _ in range(2))
    if shape == "circle":
        pen.circle((x, y), radius, ink)
    elif shape == "cross":
        for wide, high in ((radius, radius // 4), (radius // 4, radius)):
            pen.rectangle((x - wide, y - high, x + wide, y + high), ink)
    else:
        pen.regular_polygon((x, y, radius), {"triangle": 3, "square": 4}[shape], fill=ink)
    return image


def rows(count: int, first_seed: int = 1) -> list[dict[str, Any]]:
    """Rows of `image`, `question` and `answer`, with each dock equally often."""
    shapes = [list(DOCKS)[number % len(DOCKS)] for number in range(count)]
    return [
        {"image": draw(shape, seed), "question": QUESTION, "answer": DOCKS[shape]}
        for seed, shape in enumerate(shapes, first_seed)
    ]
