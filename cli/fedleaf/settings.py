"""The keyword arguments of `fedleaf.simulate`, as a type checker sees them."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, TypedDict

if TYPE_CHECKING:
    from fedleaf_common.config.experiment import Baseline, Partition

AnyPath = str | os.PathLike[str]


class SimulationSettings(TypedDict, total=False):
    """The keys of `--config`, which `docs/configuration.md` describes. `recipe` and `strategy` have their own."""

    rounds: int
    seed: int
    alone: bool
    common: AnyPath | None
    max_server_step: float
    strategy_options: dict[str, float]
    export: bool

    masking: bool
    local_heads: bool
    epsilon: float | None
    delta: float

    labs_per_site: int
    partition: "Partition"
    skew: float | None
    partition_seed: int
    crops: Sequence[str]
    train_per_class: int | None
    test_per_class: int | None
    share: float
    dropouts: float
    method: "Baseline"
    proximal: float
    hold_out: AnyPath | Sequence[AnyPath]

    weights: AnyPath | None
    device: Literal["auto", "cpu", "cuda"]
    bfloat16: bool
    cache_gb: float
    ray: bool
    ray_address: str | None
    ray_cpus: int
