"""The segmentation figures in docs/benchmarks.md.

    python -m benchmarks.segmentation MASKS [--tuning-half]

MASKS holds <set>/images and <set>/masks. In name order, the first, third and so on were used for tuning, and the others
are reported. Prints a JSON object for each method.
"""

import json
import time
from pathlib import Path
from statistics import fmean

import numpy as np
import typer
from PIL import Image

from fedleaf_client.imaging.segmentation import BACKGROUND, LESION, segment
from fedleaf_common.config.preprocessing import SEGMENTERS, Segmenter
from fedleaf_common.metrics.classification import overlap


def measure(folder: Path, method: Segmenter, *, tuning_half: bool) -> dict[str, float]:
    """Mean IoU and Dice per photo. Lesions are scored on the photos that have some, and speed at a side of 256.

    `measured` is the share of photos that get an affected share. Its errors count only where lesions are marked.
    """
    leaves, lesions, found, measured, errors = [], [], [], [], []
    seconds = 0.0
    for path in sorted((folder / "images").iterdir())[not tuning_half :: 2]:
        picture, truth = Image.open(path).convert("RGB"), np.asarray(Image.open(folder / "masks" / f"{path.stem}.png"))
        result = segment(np.asarray(picture), method)
        found.append(result.found)
        measured.append(result.affected is not None)
        if result.affected is not None and (truth == LESION).any():
            errors.append(abs(result.affected - float((truth == LESION).sum() / (truth != BACKGROUND).sum())))
        leaves.append(overlap(result.labels != BACKGROUND, truth != BACKGROUND))
        lesions += [overlap(result.labels == LESION, truth == LESION)] if (truth == LESION).any() else []
        square, started = np.asarray(picture.resize((256, 256))), time.perf_counter()
        segment(square, method)
        seconds += time.perf_counter() - started
    figures = {"photos": len(found), "found": fmean(found), "photos_per_s": len(found) / seconds}
    figures["measured"] = fmean(measured)
    if errors:
        figures |= {"mean_share_error": fmean(errors), "worst_share_error": max(errors)}
    for part, scores in (("leaf", leaves), ("lesion", lesions)):
        figures |= dict(zip((f"{part}_iou", f"{part}_dice"), map(fmean, zip(*scores, strict=True)), strict=False))
    return {name: round(value, 3) for name, value in figures.items()}


def main(masks: Path, tuning_half: bool = False) -> None:
    for method in SEGMENTERS:
        sets = sorted(path.parent for path in masks.glob("*/images"))
        print(json.dumps({"method": method} | {s.name: measure(s, method, tuning_half=tuning_half) for s in sets}))


if __name__ == "__main__":
    typer.run(main)
