"""A few of a lab's photos after each stage of a recipe, side by side."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngInfo

from fedleaf_client.data.dataset import Dataset, Photo
from fedleaf_client.data.decoding.decode import to_input
from fedleaf_client.imaging import filters, overlays, preparation
from fedleaf_client.imaging.segmentation import segment
from fedleaf_client.imaging.views import ViewTransform
from fedleaf_common.config.recipe import Recipe
from fedleaf_common.storage import output_paths

_CELL, _GAP, _CAPTION = 180, 6, 22
_AUGMENTED = 2
_MARK = "fedleaf preview"


def preview(dataset: Dataset, recipe: Recipe, count: int) -> bytes:
    """A PNG with a row for each photo. Its last column is what `fedleaf segment` finds, whatever the recipe."""
    photos = dataset.on("train")
    transform = ViewTransform(preparation.tuned_on(recipe.preparation, photos, 0), recipe.augmentation, 0, ())
    rows = [_row(photo, transform, recipe) for photo in _from_each_class(photos, count)]
    sheet = Image.new("RGB", (_GAP + len(rows[0]) * (_CELL + _GAP), _GAP + len(rows) * (_CELL + _CAPTION)), "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)
    for y, row in enumerate(rows):
        for x, (caption, picture) in enumerate(row):
            left, top = _GAP + x * (_CELL + _GAP), y * (_CELL + _CAPTION)
            draw.text((left, top + 5), caption, "#1e2622", font)
            sheet.paste(picture.resize((_CELL, _CELL), Image.Resampling.LANCZOS), (left, top + _CAPTION))
    data, notes = io.BytesIO(), PngInfo()
    notes.add_text("Software", _MARK)
    sheet.save(data, "PNG", pnginfo=notes)
    return data.getvalue()


def require_free(out: Path, photos: Path) -> None:
    """Refuse a path that lies among the photos, or holds anything but an earlier preview."""
    output_paths.require_outside(out, [photos])
    output_paths.require_own_file(out, _MARK.encode(), "preview", "Give another --out, ending in .png.")


def _from_each_class(photos: Sequence[Photo], count: int) -> list[Photo]:
    classes = [[photo for photo in photos if photo.label == label] for label in sorted({p.label for p in photos})]
    return [own[turn] for turn in range(count) for own in classes if turn < len(own)][:count]


def _row(photo: Photo, transform: ViewTransform, recipe: Recipe) -> list[tuple[str, Image.Image]]:
    picture, views = photo.open(transform.preparation.size), range(1, min(recipe.augmentation.views, 1 + _AUGMENTED))
    stages = preparation.after_each_stage(picture, transform.preparation)
    cells = [(name.replace("_", " "), filters.to_pixels(image)) for name, image in stages]
    cells += [(f"augmented: {recipe.augmentation.kind}", transform.pixels(photo, number)) for number in views]
    found = segment(np.asarray(picture))
    marked = to_input(overlays.overlay(np.asarray(picture), found), _CELL)
    cells.append(("lesions: not measured" if found.doubt else f"lesions: {found.affected:.1%} of leaf", marked))
    return [(caption, Image.fromarray(pixels)) for caption, pixels in cells]
