"""The segmentation figures in docs/benchmarks.md.

    python -m benchmarks.segmentation MASKS [--tuning-half]

MASKS holds <set>/images and <set>/masks. In name order, the first, third and so on were used for tuning, and the others
are reported. Prints a JSON object for each segmenter.
"""

import json
import time
from pathlib import Path
from statistics import fmean

import numpy as np
import typer
from PIL import Image

from fedleaf_client.imaging.segmentation import BACKGROUND, LESION, segment
from fedleaf_common.arrays import Flags
from fedleaf_common.config.preprocessing import SEGMENTERS, Segmenter


def overlap(marked: Flags, truth: Flags) -> tuple[float, float]:
    """IoU and Dice. Two empty masks agree fully."""
    both = int((marked & truth).sum())
    either = int((marked | truth).sum())
    return (both / either, 2 * both / (both + either)) if either else (1.0, 1.0)


def measure(folder: Path, segmenter: Segmenter, *, tuning_half: bool) -> dict[str, float]:
    """Mean IoU and Dice per photo. Lesions are scored on the photos that have some, and speed at a side of 256.

    `measured` is the share of photos that get an affected share. Its errors count only where lesions are marked.
    """
    leaves = []
    lesions = []
    found = []
    measured = []
    errors = []
    seconds = 0.0
    paths = sorted((folder / "images").iterdir())
    for path in paths[::2] if tuning_half else paths[1::2]:
        picture = Image.open(path).convert("RGB")
        truth = np.asarray(Image.open(folder / "masks" / f"{path.stem}.png"))
        result = segment(np.asarray(picture), segmenter)
        found.append(result.found)
        measured.append(result.affected is not None)
        if result.affected is not None and (truth == LESION).any():
            errors.append(abs(result.affected - float((truth == LESION).sum() / (truth != BACKGROUND).sum())))
        leaves.append(overlap(result.labels != BACKGROUND, truth != BACKGROUND))
        if (truth == LESION).any():
            lesions.append(overlap(result.labels == LESION, truth == LESION))
        square = np.asarray(picture.resize((256, 256)))
        started = time.perf_counter()
        segment(square, segmenter)
        seconds += time.perf_counter() - started
    figures = {"photos": len(found), "found": fmean(found), "photos_per_s": len(found) / seconds}
    figures["measured"] = fmean(measured)
    if errors:
        figures |= {"mean_share_error": fmean(errors), "worst_share_error": max(errors)}
    for part, scores in (("leaf", leaves), ("lesion", lesions)):
        figures |= dict(zip((f"{part}_iou", f"{part}_dice"), map(fmean, zip(*scores, strict=True)), strict=False))
    return {name: round(value, 3) for name, value in figures.items()}


def main(masks: Path, tuning_half: bool = False) -> None:
    """Score each segmenter against masks drawn by hand."""
    for segmenter in SEGMENTERS:
        sets = sorted(path.parent for path in masks.glob("*/images"))
        print(
            json.dumps({"method": segmenter} | {s.name: measure(s, segmenter, tuning_half=tuning_half) for s in sets})
        )


if __name__ == "__main__":
    typer.run(main)
