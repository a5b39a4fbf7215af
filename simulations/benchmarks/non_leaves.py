"""Pictures that show no leaf, to see whether a model declines them. The objects are scikit-image's sample photos."""

import importlib
import random
import string
from collections.abc import Callable, Iterator

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_OBJECTS = ("astronaut", "brick", "camera", "chelsea", "clock", "coffee", "coins", "gravel", "rocket")


def non_leaves(each: int, seed: int) -> Iterator[tuple[str, Image.Image]]:
    """`each` of four kinds, by kind. All but the objects are generated."""
    rng = random.Random(seed)
    makers: dict[str, Callable[[random.Random], Image.Image]] = {
        "document": _document,
        "screenshot": _screenshot,
        "blank": _blank,
        "object": _object,
    }
    for kind, make in makers.items():
        for _ in range(each):
            yield kind, make(rng)


def _document(rng: random.Random) -> Image.Image:
    page = Image.new("RGB", (480, 640), _colour(rng, 215, 255))
    size = rng.randrange(9, 26)
    draw = ImageDraw.Draw(page)
    for top in range(40, rng.randrange(300, 600), round(1.5 * size)):
        draw.text((36, top), _line(rng, 800 // size), _colour(rng, 0, 60), ImageFont.load_default(size))
    return page.rotate(rng.uniform(-8, 8), Image.Resampling.BILINEAR, fillcolor=_colour(rng, 60, 200))


def _screenshot(rng: random.Random) -> Image.Image:
    screen = Image.new("RGB", rng.choice([(360, 720), (800, 500)]), rng.choice(["white", "#202124", "#e5ddd5"]))
    draw = ImageDraw.Draw(screen)
    draw.rectangle((0, 0, screen.width, 56), _colour(rng, 0, 200))
    for top in range(70, screen.height, 70):
        left = rng.randrange(10, 90)
        draw.rounded_rectangle((left, top, left + rng.randrange(120, screen.width), top + 50), 9, _colour(rng, 90, 255))
        draw.text((left + 10, top + 15), _line(rng, 18), "black", ImageFont.load_default(15))
    return screen


def _blank(rng: random.Random) -> Image.Image:
    """A covered lens, a wall or the sky: one colour, perhaps with a slope of light and sensor noise."""
    colour = rng.choice([(0, 0, 0), (255, 255, 255), _colour(rng, 0, 255), _colour(rng, 0, 255)])
    slope = np.linspace(0, rng.choice([0, 40]), 320)[:, None, None]
    grain = np.random.default_rng(rng.getrandbits(32)).normal(0, rng.choice([0, 3, 10]), (320, 320, 3))
    return Image.fromarray((colour + slope + grain).clip(0, 255).astype(np.uint8))


def _object(rng: random.Random) -> Image.Image:
    photo = Image.fromarray(getattr(importlib.import_module("skimage.data"), rng.choice(_OBJECTS))()).convert("RGB")
    side = round(min(photo.size) * rng.uniform(0.5, 1))
    left, top = (rng.randint(0, length - side) for length in photo.size)
    return photo.crop((left, top, left + side, top + side))


def _colour(rng: random.Random, low: int, high: int) -> tuple[int, int, int]:
    return rng.randint(low, high), rng.randint(low, high), rng.randint(low, high)


def _line(rng: random.Random, length: int) -> str:
    return "".join(rng.choices(string.ascii_lowercase + " " * 6, k=length))
