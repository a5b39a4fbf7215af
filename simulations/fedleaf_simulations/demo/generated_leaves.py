"""Drawn leaves and lesions for the demo and the tests. They are no photos, and prove nothing about accuracy."""

from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np
from PIL import Image, ImageDraw

from fedleaf_common.arrays import Floats

Colour = tuple[int, int, int]
SIZE = 256


@dataclass(frozen=True)
class Shape:
    """The outline of a crop's leaf.

    A blade's half-width as a share of its length, where it is widest (0 base, 1 tip), its teeth and its lobes.
    """

    colour: Colour
    width: float
    widest: float = 0.45
    teeth: int = 0
    lobes: int = 1


@dataclass(frozen=True)
class Symptom:
    """How a generated disease looks.

    `spots` draws `count` lesions of about `radius` pixels; `mottle` and `margin` tint the blade instead.
    """

    pattern: Literal["none", "spots", "mottle", "margin"] = "none"
    colour: Colour = (0, 0, 0)
    count: int = 0
    radius: float = 0
    halo: Colour | None = None


def draw_leaf(shape: Shape, symptom: Symptom, rng: np.random.Generator) -> Image.Image:
    """One generated leaf."""
    blade, veins = _outline(shape, rng)
    leaf = (np.array(shape.colour) + rng.normal(0, 7, 3)) * (0.85 + 0.3 * _noise(5, rng))[..., None]
    leaf = _paint(leaf, (165, 195, 115), 0.6 * veins)
    leaf = _afflict(leaf, blade, symptom, rng)
    soil = (np.array((118, 96, 74)) + rng.normal(0, 4, 3)) * (0.6 + 0.4 * _noise(7, rng) + 0.3 * _noise(70, rng))[
        ..., None
    ]
    shadow = cv2.GaussianBlur(np.roll(blade, (5, 4), (0, 1)), (0, 0), 4)[..., None]
    scene = soil * (1 - 0.5 * shadow) * (1 - blade[..., None]) + leaf * blade[..., None]
    scene = scene * rng.uniform(0.8, 1.2) + rng.normal(0, 3, scene.shape)
    picture = Image.fromarray(scene.clip(0, 255).astype(np.uint8))
    ImageDraw.Draw(picture).text((4, SIZE - 13), "GENERATED", fill="white")
    return picture


def _outline(shape: Shape, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """Masks of the blade and of its veins."""
    blade, veins = np.zeros((2, SIZE, SIZE), np.uint8)
    heading = rng.uniform(0, 2 * np.pi)
    length = SIZE * rng.uniform(0.72, 0.9) * (1 if shape.lobes == 1 else 0.58)
    along = np.linspace(0, 1, 160)
    half = shape.width * np.sin(np.pi * along ** (np.log(0.5) / np.log(shape.widest))).clip(0) ** 0.8
    half *= 1 + 0.09 * (along * shape.teeth % 1)
    base = (
        SIZE / 2 * (1 + 1j)
        + complex(*rng.normal(0, 5, 2))
        - np.exp(1j * heading) * length * (0.5 if shape.lobes == 1 else 0.2)
    )
    for lobe in np.arange(shape.lobes) - (shape.lobes - 1) / 2:
        axis = np.exp(1j * (heading + 0.75 * lobe)) * length
        spine = along + 1j * rng.normal(0, 0.12) * along * (1 - along)
        lines = [spine] + [
            np.array([spine[i], spine[i + 16] + s * half[i + 16]]) for i in range(12, 135, 20) for s in (1j, -1j)
        ]
        edge = np.concatenate([spine + 1j * half, (spine - 1j * half)[::-1]])
        cv2.fillPoly(blade, [_points(base + axis * edge)], (255,), cv2.LINE_AA)
        cv2.polylines(veins, [_points(base + axis * line) for line in lines], False, (255,), 1, cv2.LINE_AA)
    return blade / 255, veins / 255


def _afflict(leaf: Floats, blade: Floats, symptom: Symptom, rng: np.random.Generator) -> Floats:
    severity = rng.uniform(0.2, 1.2)
    match symptom.pattern:
        case "mottle":
            return _paint(leaf, symptom.colour, ((_noise(symptom.count, rng) - 0.5) * 6).clip(0, 1) * min(severity, 1))
        case "margin":
            depth = cv2.distanceTransform((blade > 0.5).astype(np.uint8), cv2.DIST_L2, 3)
            return _paint(
                leaf, symptom.colour, (2.5 * (severity * _noise(6, rng) - depth / symptom.radius) + 0.4).clip(0, 1)
            )
        case "spots":
            rows, columns = np.indices(blade.shape)
            nearest = np.full(blade.shape, np.inf)
            for row, column in rng.choice(np.argwhere(blade == 1), max(1, round(symptom.count * severity))):
                reach = np.hypot(rows - row, columns - column) / (symptom.radius * rng.uniform(0.6, 1.4))
                nearest = np.minimum(nearest, reach)
            nearest *= 0.75 + 0.5 * _noise(40, rng)
            if symptom.halo:
                leaf = _paint(leaf, symptom.halo, (2.1 - nearest).clip(0, 0.85))
            return _paint(leaf, symptom.colour, (4 * (1.1 - nearest)).clip(0, 1))
    return leaf


def _points(positions: np.ndarray) -> np.ndarray:
    return np.column_stack([positions.real, positions.imag]).round().astype(np.int32)


def _noise(cells: int, rng: np.random.Generator) -> Floats:
    return np.asarray(cv2.resize(rng.random((cells, cells)), (SIZE, SIZE), interpolation=cv2.INTER_CUBIC), float)


def _paint(picture: Floats, colour: Colour, cover: Floats) -> Floats:
    return np.asarray(picture + (np.array(colour) - picture) * cover[..., None])
