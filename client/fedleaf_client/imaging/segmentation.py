"""Background, leaf and lesion. Every segmenter finds the leaf first, then looks for lesions inside it.

They suit one leaf on a plain background. On any other photo they give no affected share, and say why.
"""

from dataclasses import dataclass
from typing import Any, Literal, assert_never

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedleaf_client.imaging import clustering, filters
from fedleaf_common.arrays import Flags, Floats, Pixels
from fedleaf_common.config.preprocessing import Clustering, Segmenter

BACKGROUND = 0
LEAF = 1
LESION = 2
WORKING_SIDE = 512

Doubt = Literal["no_leaf", "patterned_background", "brown_background", "unclear_margin"]
DOUBTS: dict[Doubt, str] = {
    "no_leaf": "no leaf outline found",
    "patterned_background": "the background is not plain",
    "brown_background": "the background is as brown as dead tissue",
    "unclear_margin": "dead tissue and shadow at the margin cannot be told from the background",
}
"""Why a photo gets no affected share."""

_SAMPLE = 600
_LESION_DEGREES = 10
_LEAST_GREEN_DEGREES = -12
_LESION_PIXELS = 6e-5
_GREENEST_LESION_DEGREES = -10
_DEAD_WARMTH = 0.2
_DEAD_LIGHT = 0.55
_EDGE = 0.02
_MAX_BORDER_LEAF = 0.3
_MIN_LEAF = 0.03
_MAX_CLUTTER = 0.33
_MIN_CONTRAST = 8
_MAX_GREEN_BACKGROUND = 0.06
_MAX_PATTERN = 0.02
_BROWN_YELLOWNESS = 8
_BLACK_LIGHTNESS = 15
_SAME_CHROMA = 6
_UNCLEAR_OF_LEAF = 0.03
_UNCLEAR_OF_LESIONS = 0.25


@dataclass(frozen=True)
class Segmentation:
    """Each pixel's label. Without a leaf `found`, the whole picture is marked as leaf, so that nothing is blanked."""

    labels: Pixels
    doubt: Doubt | None

    @property
    def found(self) -> bool:
        """Whether a leaf's outline was found."""
        return self.doubt != "no_leaf"

    @property
    def affected(self) -> float | None:
        """The share of the leaf's area that is lesion, unless there is a `doubt`."""
        return None if self.doubt else float((self.labels == LESION).sum() / (self.labels != BACKGROUND).sum())


def segment(pixels: Pixels, segmenter: Segmenter = "ahkm-fcm", settings: Clustering | None = None) -> Segmentation:
    """A photo's background, leaf and lesions. A large one is worked on at WORKING_SIDE, and its labels scaled up."""
    small = _shrunk(pixels)
    settings = settings or Clustering()
    colours = _cielab(small)
    leaf = _find_leaf(small, colours, segmenter, settings)
    if leaf is None:
        return Segmentation(np.full(pixels.shape[:2], LEAF, np.uint8), "no_leaf")
    lesions = _find_lesions(colours, leaf, segmenter, settings)
    labels = Image.fromarray(leaf.astype(np.uint8) + lesions).resize(pixels.shape[1::-1], Image.Resampling.NEAREST)
    return Segmentation(np.asarray(labels), _doubt(small, colours, leaf, lesions))


def find_leaf(pixels: Pixels, segmenter: Segmenter = "ahkm-fcm", settings: Clustering | None = None) -> Flags | None:
    """The leaf alone, lesions included."""
    small = _shrunk(pixels)
    leaf = _find_leaf(small, _cielab(small), segmenter, settings or Clustering())
    if leaf is None:
        return None
    return np.asarray(Image.fromarray(leaf).resize(pixels.shape[1::-1], Image.Resampling.NEAREST))


def chroma_sample(pixels: Pixels) -> Floats:
    """The points that AHKM-FCM clusters to find the leaf."""
    return _sample(_cielab(pixels)[..., 1:].reshape(-1, 2))


def _cielab(pixels: Pixels) -> Floats:
    smooth = np.asarray(cv2.medianBlur(np.ascontiguousarray(pixels), 3), np.uint8)
    return np.asarray(cv2.cvtColor(filters.to_floats(smooth), cv2.COLOR_RGB2Lab), np.float32)


def _find_leaf(pixels: Pixels, colours: Floats, segmenter: Segmenter, settings: Clustering) -> Flags | None:
    if min(pixels.shape[:2]) < 16:
        return None
    chroma = np.ascontiguousarray(colours[..., 1:])
    match segmenter:
        case "ahkm-fcm":
            rough = _with_dead_tissue(pixels, _by_clusters(chroma, settings))
        case "adaptive":
            rough = _by_local_threshold(chroma)
        case "otsu":
            rough = _by_otsu(chroma)
        case "watershed":
            rough = _by_watershed(pixels, _by_otsu(chroma))
        case "grabcut":
            rough = _by_grabcut(pixels)
        case _:
            assert_never(segmenter)
    leaf = _largest_whole(rough)
    return leaf if _believable(chroma, leaf) else None


def _by_clusters(chroma: Floats, settings: Clustering) -> Flags:
    """A cluster is background if it is about as common on the border as anywhere."""
    centres = clustering.hybrid_centres(_sample(chroma.reshape(-1, 2)), settings)
    labels = clustering.nearest(chroma, centres)
    border, overall = (np.bincount(v, minlength=len(centres)) / v.size for v in (_border(labels), labels.ravel()))
    return np.asarray(((border <= 0.7 * overall) & (border < border.max()))[labels])


def _with_dead_tissue(pixels: Pixels, living: Flags) -> Flags:
    """Dark brown has too little chroma to cluster with the leaf. Unlike a shadow, it is much warmer than the ground."""
    if living.all():
        return living
    smooth = np.asarray(cv2.blur(pixels, (3, 3)), np.float32) + 8  # The offset calms ratios near black.
    warmth = np.log(smooth[..., 0] / smooth[..., 2])
    light = filters.luma(smooth)
    usual_warmth, usual_light = (np.median(values[~living][::7]) for values in (warmth, light))
    warmer = warmth > usual_warmth + _DEAD_WARMTH
    darker = light < _DEAD_LIGHT * usual_light
    redder_than_green = smooth[..., 0] > smooth[..., 1]
    return np.asarray(living | (warmer & darker & redder_than_green))


def _by_local_threshold(chroma: Floats) -> Flags:
    greenness = chroma[..., 1] - chroma[..., 0]
    return filters.above_local_threshold(greenness, max(greenness.shape) | 1, 0.2)


def _by_otsu(chroma: Floats) -> Flags:
    return np.asarray(chroma[..., 1] > _otsu(chroma[..., 1]))


def _by_watershed(pixels: Pixels, rough: Flags) -> Flags:
    """Flood from well inside and well outside the rough outline."""
    whole = _largest_whole(rough)
    markers = (2 * _eroded(whole, 0.04) + _eroded(~whole, 0.04)).astype(np.int32)
    return np.asarray(cv2.watershed(np.ascontiguousarray(pixels), markers) == 2)


def _by_grabcut(pixels: Pixels) -> Flags:
    height, width = pixels.shape[:2]
    models = (np.zeros((1, 65)), np.zeros((1, 65)))
    labels = np.zeros((height, width), np.uint8)
    cv2.setRNGSeed(0)
    cv2.grabCut(np.ascontiguousarray(pixels), labels, (2, 2, width - 4, height - 4), *models, 3, cv2.GC_INIT_WITH_RECT)
    return np.isin(labels, (cv2.GC_FGD, cv2.GC_PR_FGD))


def _believable(chroma: Floats, leaf: Flags) -> bool:
    """One object, mostly inside the frame, on a background that is even, unlike it, and not itself foliage."""
    if not _MIN_LEAF < leaf.mean() < 1 - _MIN_LEAF or _border(leaf).mean() > _MAX_BORDER_LEAF:
        return False
    inside, outside = (_sample(chroma[::2, ::2][part[::2, ::2]]) for part in (leaf, ~leaf))
    leaf_colour = np.median(inside, 0)
    background = np.median(outside, 0)
    contrast = float(np.linalg.norm(leaf_colour - background))
    clutter = float(np.percentile(np.linalg.norm(outside - background, axis=1), 80))
    foliage = ((outside[:, 0] < -10) & (outside[:, 1] > 5)).mean()
    leaf_like = leaf_colour[1] - leaf_colour[0] > background[1] - background[0]
    return bool(leaf_like and contrast > max(_MIN_CONTRAST, clutter / _MAX_CLUTTER) and foliage < _MAX_GREEN_BACKGROUND)


def _doubt(pixels: Pixels, colours: Floats, leaf: Flags, lesions: Flags) -> Doubt | None:
    """A share is only as good as the outline, and the outline follows colour, which dead tissue has lost."""
    around = _eroded(~leaf, _EDGE)
    if not around.any():
        return "unclear_margin"
    smooth = np.asarray(cv2.blur(pixels, (5, 5)), np.float32) + 8
    warmth = np.log(smooth[..., 0] / smooth[..., 2])
    ground = np.median(colours[around][::5], 0)
    ground_warmth = np.median(warmth[around][::5])
    if _pattern(colours[..., 0], leaf) > _MAX_PATTERN:
        return "patterned_background"
    if ground_warmth > _DEAD_WARMTH and ground[2] > _BROWN_YELLOWNESS:
        return "brown_background"
    black = colours[..., 0] < _BLACK_LIGHTNESS
    brown = (warmth > max(ground_warmth, 0) + _DEAD_WARMTH) & ~black
    brown &= (colours[..., 1] > ground[1]) & (colours[..., 2] > ground[2] + _BROWN_YELLOWNESS / 2)
    patches = cv2.morphologyEx((brown & ~leaf).astype(np.uint8), cv2.MORPH_OPEN, np.ones((5, 5), np.uint8)) > 0
    maybe_leaf = _touching(patches, ~around)
    like_ground = np.linalg.norm(colours[..., 1:] - ground[1:], axis=-1) < _SAME_CHROMA
    maybe_shadow = lesions & _touching(leaf & (black | like_ground), ~_eroded(leaf, _EDGE))
    allowed = max(_UNCLEAR_OF_LEAF * leaf.sum(), _UNCLEAR_OF_LESIONS * lesions.sum())
    return "unclear_margin" if (maybe_leaf | maybe_shadow).sum() > allowed else None


def _pattern(lightness: Floats, leaf: Flags) -> float:
    """The background's usual contrast at the scale of crumbs and stalks. Grain is finer, and uneven light coarser."""
    clear_of_leaf = _eroded(~leaf, 4 * _EDGE)
    unit = float(np.sqrt(leaf.size)) / 256
    if not clear_of_leaf.any():
        return 0
    fine, coarse = (cv2.GaussianBlur(lightness, (0, 0), width * unit)[clear_of_leaf][::5] for width in (1.5, 4))
    return float(np.median(np.abs(fine - coarse)) / (np.median(coarse) + 16))  # L* + 16 scales with the exposure.


def _touching(mask: Flags, other: Flags) -> Flags:
    """The regions of `mask` that reach into `other`."""
    count, blobs = cv2.connectedComponents(mask.astype(np.uint8))
    return np.asarray((np.bincount(blobs[mask & other], minlength=count) > 0).take(blobs.astype(np.intp)))


def _find_lesions(colours: Floats, leaf: Flags, segmenter: Segmenter, settings: Clustering) -> Flags:
    """Lesions are yellower or redder in hue than the healthy tissue. The offset calms the hue of dull pixels."""
    hue = np.degrees(np.arctan2(colours[..., 1], np.maximum(colours[..., 2], 0) + 10))
    inner = _eroded(leaf, _EDGE)
    values = hue[inner if inner.any() else leaf]
    if segmenter == "ahkm-fcm":
        marked = hue > _lesion_boundary(values, settings)
    elif segmenter == "adaptive":
        marked = filters.above_local_threshold(np.where(leaf, hue, np.median(values)), max(hue.shape) // 2 | 1, 2)
    else:
        marked = hue > _otsu(values)
    marked &= leaf & (hue > _healthy_hue(values) + _LESION_DEGREES / 2)
    marked &= (hue > _GREENEST_LESION_DEGREES) & (colours[..., 2] > 0)  # Not pale green, and not the blue of glare.
    marked &= ~_eroded(~(marked & inner), 1.5 * _EDGE)  # The rim blends with the background, so only near a lesion.
    count, blobs = cv2.connectedComponents(marked.astype(np.uint8))
    real = np.bincount(blobs[inner], minlength=count) >= max(1, _LESION_PIXELS * leaf.size)
    return np.asarray(_filled(real[blobs] & marked) & leaf)


def _lesion_boundary(hues: Floats, settings: Clustering) -> float:
    """Cluster the hues. The reddest twentieth weighs as much as the rest, or small lesions would get no cluster."""
    reddest = hues[hues >= np.percentile(hues, 95)]
    limit = _healthy_hue(hues) + _LESION_DEGREES
    points = np.concatenate([_sample(hues, _SAMPLE // 2), _sample(reddest, _SAMPLE // 2)])
    centres = np.sort(clustering.hybrid_centres(points[:, None], settings)[:, 0])
    sick = centres > limit
    return float(centres[sick][0] + centres[~sick][-1]) / 2 if sick.any() and not sick.all() else limit


def _healthy_hue(hues: Floats) -> float:
    """The leaf's usual hue, unless most of the leaf is no longer green."""
    return min(float(np.median(hues)), _LEAST_GREEN_DEGREES)


def _otsu(values: Floats) -> float:
    low = float(values.min())
    span = float(np.ptp(values)) or 1.0
    level, _ = cv2.threshold(filters.to_pixels((values - low) / span), 0, 255, cv2.THRESH_OTSU)
    return low + (level + 0.5) * span / 255


def _largest_whole(mask: Flags) -> Flags:
    opened = cv2.morphologyEx(mask.astype(np.uint8), cv2.MORPH_OPEN, np.ones((3, 3), np.uint8))
    count, blobs, stats, _ = cv2.connectedComponentsWithStats(opened)
    return _filled(np.asarray(blobs == 1 + stats[1:, cv2.CC_STAT_AREA].argmax())) if count > 1 else opened > 0


def _filled(mask: Flags) -> Flags:
    outlines, _ = cv2.findContours(mask.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return np.asarray(cv2.drawContours(np.zeros(mask.shape, np.uint8), outlines, -1, (1,), cv2.FILLED) > 0)


def _eroded(mask: Flags, share: float) -> Flags:
    width = max(3, round(share * np.sqrt(mask.size))) | 1
    return np.asarray(cv2.erode(mask.astype(np.uint8), np.ones((width, width), np.uint8)) > 0)


def _border(labels: NDArray[Any]) -> NDArray[Any]:
    return np.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1]])


def _sample(points: Floats, count: int = _SAMPLE) -> Floats:
    return points[np.random.default_rng(0).integers(len(points), size=count)]


def _shrunk(pixels: Pixels) -> Pixels:
    picture = Image.fromarray(pixels)
    picture.thumbnail((WORKING_SIDE, WORKING_SIDE), Image.Resampling.BILINEAR)
    return np.asarray(picture)
