"""What a server knows of a finished run's model. With a list of classes, that gives the network's model."""

from collections.abc import Mapping
from dataclasses import dataclass

from fedleaf_common.arrays import Floats, Integers
from fedleaf_common.config.recipe import Recipe
from fedleaf_common.lineage import Lineage
from fedleaf_common.results import NetworkCalibration, PooledGain, SummedScore


@dataclass(frozen=True)
class SharedModel:
    """The members that most labs share, as the labs hold them.

    recipe: that by which most labs showed photos to these members.
    pins: each member's digest.
    offsets: each member's, rounded as they were sent.
    trained: the Bloom filter of the classes trained into them.
    score: their summed validation count, if there is one.
    """

    recipe: Recipe
    pins: Mapping[str, str]
    offsets: Mapping[str, Floats]
    trained: Integers
    calibration: NetworkCalibration | None
    score: SummedScore | None
    gain: PooledGain | None
    lineage: Lineage
