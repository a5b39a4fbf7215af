"""The preprocessing stages that a recipe can list. The defaults are our readings of the papers in docs/recipes.md."""

from typing import Annotated, Literal, get_args

from pydantic import AfterValidator, Field

from fedleaf_common.storage.files import Record

Segmenter = Literal["ahkm-fcm", "adaptive", "otsu", "watershed", "grabcut"]
SEGMENTERS: tuple[Segmenter, ...] = get_args(Segmenter)


def _odd(window: int) -> int:
    if window % 2 == 0:
        raise ValueError("a window must be an odd number of pixels")
    return window


Window = Annotated[int, Field(ge=3, le=99), AfterValidator(_odd)]


class LeafCrop(Record):
    """Cut to the leaf's bounding box, widened by `margin`, if a leaf is found."""

    stage: Literal["leaf_crop"] = "leaf_crop"
    margin: float = Field(0.05, ge=0, le=0.5)


class Median(Record):
    """Replace each pixel by the median of its window."""

    stage: Literal["median"] = "median"
    window: Window = 3


class Bilateral(Record):
    """Smooth, but keep edges. `space` is in pixels, and `colour` on a scale of 0 to 1."""

    stage: Literal["bilateral"] = "bilateral"
    window: Window = 5
    space: float = Field(2, gt=0, le=50)
    colour: float = Field(0.1, gt=0, le=1)


class Wiener(Record):
    """Smooth most where a window varies least."""

    stage: Literal["wiener"] = "wiener"
    window: Window = 5


class Clahe(Record):
    """Equalise brightness in each of `spaces`, and average the results."""

    stage: Literal["clahe"] = "clahe"
    spaces: tuple[Literal["yiq", "hsi"], ...] = Field(("yiq",), min_length=1)
    clip: float = Field(2, ge=1, le=40)
    tiles: int = Field(8, ge=1, le=32)


class Decorrelation(Record):
    """Stretch the colours until the channels are uncorrelated."""

    stage: Literal["decorrelation"] = "decorrelation"


class Gamma(Record):
    """Raise each value, from 0 to 1, to `power`. A power under 1 brightens."""

    stage: Literal["gamma"] = "gamma"
    power: float = Field(0.8, ge=0.1, le=10)


class AdaptiveThreshold(Record):
    """Dim to `keep` each pixel darker than its window's mean plus `deviations` of its standard deviation."""

    stage: Literal["adaptive_threshold"] = "adaptive_threshold"
    window: Window = 31
    deviations: float = Field(-0.2, ge=-3, le=3)
    keep: float = Field(0.5, ge=0, le=1)


class Clustering(Record):
    """The settings of AHKM-FCM, within the ranges that its paper searches."""

    attempts: int = Field(2, ge=2, le=10)
    fuzzifier: float = Field(2, ge=2, le=20)
    epsilon: float = Field(5, ge=1, le=10)
    iterations: int = Field(20, ge=10, le=100)


class Segment(Clustering):
    """Black out the background if a leaf is found. IRV-WSA spends `tune` evaluations on the clustering's settings."""

    stage: Literal["segment"] = "segment"
    method: Segmenter = "ahkm-fcm"
    tune: int = Field(0, ge=0, le=510)


class Custom(Record):
    """The user's own stage, which `fedleaf.register_stage` has given this `name`. Only the name is ever stored."""

    stage: Literal["custom"] = "custom"
    name: str = Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]*$", max_length=100)


Stage = Annotated[
    LeafCrop | Median | Bilateral | Wiener | Clahe | Decorrelation | Gamma | AdaptiveThreshold | Segment | Custom,
    Field(discriminator="stage"),
]


class Preparation(Record):
    """The way from an upright photo to a network's input: a crop if that comes first, a square, the other stages."""

    size: int
    stages: tuple[Stage, ...] = ()
