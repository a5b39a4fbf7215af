"""A few of a lab's photos after each stage of a recipe, side by side."""

import io
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngInfo

from fedleaf_client.data.dataset import Dataset, Photo, read_dataset
from fedleaf_client.data.decoding.decode import to_input
from fedleaf_client.imaging import filters, overlays, preparation
from fedleaf_client.imaging.segmentation import segment
from fedleaf_client.imaging.views import ViewTransform
from fedleaf_common.arrays import Pixels
from fedleaf_common.config.recipe import Recipe, load_recipe
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_common.storage import files, output_paths

MAX_PHOTOS = 50
_CELL = 180
_GAP = 6
_CAPTION = 22
_AUGMENTED = 2
_MARK = "fedleaf preview"


def write_preview(
    photos: str | os.PathLike[str],
    out: str | os.PathLike[str] = "preview.png",
    *,
    recipe: Recipe | str | os.PathLike[str] | None = None,
    count: int = 4,
) -> Path:
    """Write a PNG of `count` of a lab's photos after each stage of a recipe, by default the lab's. Returns its path."""
    if not 1 <= count <= MAX_PHOTOS:
        raise FedleafError(f"A preview cannot show {count} photos. Give a count from 1 to {MAX_PHOTOS}.")
    path = Path(out)
    output_paths.require_outside(path, [Path(photos)])
    output_paths.require_own_file(path, _MARK.encode(), "preview", "Give another --out, ending in .png.")
    dataset = read_dataset(Path(photos), Progress())
    if not isinstance(recipe, Recipe):
        recipe = load_recipe(os.fspath(recipe or dataset.recipe or "default"))
    files.write_atomically(path, preview(dataset, recipe, count))
    return path


def preview(dataset: Dataset, recipe: Recipe, count: int) -> bytes:
    """A PNG with a row for each photo. Its last column is what `fedleaf segment` finds, whatever the recipe."""
    photos = dataset.on("train")
    transform = ViewTransform(preparation.tuned_on(recipe.preparation, photos, 0), recipe.augmentation, 0, ())
    rows = [_row(photo, transform, recipe) for photo in _from_each_class(photos, count)]
    sheet = Image.new("RGB", (_GAP + len(rows[0]) * (_CELL + _GAP), _GAP + len(rows) * (_CELL + _CAPTION)), "white")
    draw = ImageDraw.Draw(sheet)
    font = ImageFont.load_default(13)
    for y, row in enumerate(rows):
        for x, (caption, pixels) in enumerate(row):
            left = _GAP + x * (_CELL + _GAP)
            top = y * (_CELL + _CAPTION)
            draw.text((left, top + 5), caption, "#1e2622", font)
            cell = Image.fromarray(pixels).resize((_CELL, _CELL), Image.Resampling.LANCZOS)
            sheet.paste(cell, (left, top + _CAPTION))
    notes = PngInfo()
    notes.add_text("Software", _MARK)
    data = io.BytesIO()
    sheet.save(data, "PNG", pnginfo=notes)
    return data.getvalue()


def _from_each_class(photos: Sequence[Photo], count: int) -> list[Photo]:
    classes = [[photo for photo in photos if photo.label == label] for label in sorted({p.label for p in photos})]
    return [own[turn] for turn in range(count) for own in classes if turn < len(own)][:count]


def _row(photo: Photo, transform: ViewTransform, recipe: Recipe) -> list[tuple[str, Pixels]]:
    picture = photo.open(transform.preparation.size)
    stages = preparation.after_each_stage(picture, transform.preparation)
    cells = [(name.replace("_", " "), filters.to_pixels(image)) for name, image in stages]
    for view_number in range(1, min(recipe.augmentation.views, 1 + _AUGMENTED)):
        cells.append((f"augmented: {recipe.augmentation.kind}", transform.pixels(photo, view_number)))
    found = segment(np.asarray(picture))
    marked = to_input(overlays.overlay(np.asarray(picture), found), _CELL)
    cells.append(("lesions: not measured" if found.doubt else f"lesions: {found.affected:.1%} of leaf", marked))
    return cells
