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
    chance = random.Random(seed)
    makers: dict[str, Callable[[random.Random], Image.Image]] = {
        "document": _document,
        "screenshot": _screenshot,
        "blank": _blank,
        "object": _object,
    }
    for kind, make in makers.items():
        for _ in range(each):
            yield kind, make(chance)


def _document(chance: random.Random) -> Image.Image:
    page = Image.new("RGB", (480, 640), _colour(chance, 215, 255))
    size, draw = chance.randrange(9, 26), ImageDraw.Draw(page)
    for top in range(40, chance.randrange(300, 600), round(1.5 * size)):
        draw.text((36, top), _line(chance, 800 // size), _colour(chance, 0, 60), ImageFont.load_default(size))
    return page.rotate(chance.uniform(-8, 8), Image.Resampling.BILINEAR, fillcolor=_colour(chance, 60, 200))


def _screenshot(chance: random.Random) -> Image.Image:
    screen = Image.new("RGB", chance.choice([(360, 720), (800, 500)]), chance.choice(["white", "#202124", "#e5ddd5"]))
    draw = ImageDraw.Draw(screen)
    draw.rectangle((0, 0, screen.width, 56), _colour(chance, 0, 200))
    for top in range(70, screen.height, 70):
        left = chance.randrange(10, 90)
        draw.rounded_rectangle(
            (left, top, left + chance.randrange(120, screen.width), top + 50), 9, _colour(chance, 90, 255)
        )
        draw.text((left + 10, top + 15), _line(chance, 18), "black", ImageFont.load_default(15))
    return screen


def _blank(chance: random.Random) -> Image.Image:
    """A covered lens, a wall or the sky: one colour, perhaps with a slope of light and sensor noise."""
    colour = chance.choice([(0, 0, 0), (255, 255, 255), _colour(chance, 0, 255), _colour(chance, 0, 255)])
    slope = np.linspace(0, chance.choice([0, 40]), 320)[:, None, None]
    grain = np.random.default_rng(chance.getrandbits(32)).normal(0, chance.choice([0, 3, 10]), (320, 320, 3))
    return Image.fromarray((colour + slope + grain).clip(0, 255).astype(np.uint8))


def _object(chance: random.Random) -> Image.Image:
    photo = Image.fromarray(getattr(importlib.import_module("skimage.data"), chance.choice(_OBJECTS))()).convert("RGB")
    side = round(min(photo.size) * chance.uniform(0.5, 1))
    left, top = (chance.randint(0, length - side) for length in photo.size)
    return photo.crop((left, top, left + side, top + side))


def _colour(chance: random.Random, low: int, high: int) -> tuple[int, int, int]:
    return chance.randint(low, high), chance.randint(low, high), chance.randint(low, high)


def _line(chance: random.Random, length: int) -> str:
    return "".join(chance.choices(string.ascii_lowercase + " " * 6, k=length))
