"""Backbones that are built by code and not downloaded: ECNN, and those that a user's program registers."""

import copy
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import timm
import torch
from torch import nn

from fedleaf_client.models.ecnn import Ecnn
from fedleaf_common.config.recipe import ECNN
from fedleaf_common.errors import FedleafError


@dataclass(frozen=True)
class BackboneParts:
    """A network of your own: `stem`, each of `stages` and `end` in turn make a map (photos, channels, height, width).

    Its input is an RGB picture of 0 to 1, less `mean` and divided by `deviation`. fedleaf averages the map over its
    places. A recipe's `tail_stages` says how many of the last stages train, together with the end.
    """

    stages: Sequence[nn.Module]
    stem: nn.Module = field(default_factory=nn.Identity)
    end: nn.Module = field(default_factory=nn.Identity)
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    deviation: tuple[float, float, float] = (0.229, 0.224, 0.225)


class RegisteredNetwork(nn.Module):
    """A private copy of a user's parts, with its input's scale where timm's networks keep theirs."""

    def __init__(self, name: str, parts: BackboneParts) -> None:
        super().__init__()
        if not isinstance(parts, BackboneParts) or not len(parts.stages):
            raise FedleafError(f"The function registered as {name} must return BackboneParts with at least one stage.")
        if len(parts.mean) != 3 or len(parts.deviation) != 3 or min(parts.deviation) <= 0:
            raise FedleafError(f"{name} needs a mean and a deviation above 0 for each of red, green and blue.")
        parts = copy.deepcopy(parts)
        self.name = name
        self.pretrained_cfg = {"mean": parts.mean, "std": parts.deviation}
        self.stem = parts.stem
        self.stages = nn.ModuleList(parts.stages)
        self.end = parts.end
        if any(isinstance(layer, nn.BatchNorm2d) and not layer.track_running_stats for layer in self.modules()):
            raise FedleafError(
                f"{name} has a BatchNorm without running statistics, so an answer would depend on the other photos "
                "of its batch. Use GroupNorm there."
            )


_BUILT_IN: dict[str, Callable[[], nn.Module]] = {ECNN: Ecnn}
_registered: dict[str, Callable[[], nn.Module]] = {}


def register_backbone(name: str, build: Callable[[], BackboneParts]) -> None:
    """Make a network of your own usable as `backbone = name` in this process's recipes.

    `build` runs under a fixed seed, so that random starting weights are the same each time. A run is pinned to their
    hash. Registering a name again replaces its function.
    """
    if not re.fullmatch(r"[A-Za-z0-9_]{1,90}", name):
        raise FedleafError(f"{name!r} cannot name a backbone. Use up to 90 letters, digits and underscores.")
    if name in _BUILT_IN or name in timm.list_pretrained():
        raise FedleafError(f"There is a backbone named {name} already. Choose another name.")
    if isinstance(build, nn.Module) or not callable(build):
        raise FedleafError(f"Register {name} with a function that takes no arguments and returns BackboneParts.")
    _registered[name] = lambda: RegisteredNetwork(name, build())


def is_registered(name: str) -> bool:
    """Whether this process registered a backbone under that name."""
    return name in _registered


def is_built_by_code(name: str) -> bool:
    """Whether `build_network` knows the name. All other backbones are timm's."""
    return name in _BUILT_IN or name in _registered


def build_network(name: str) -> nn.Module:
    """A new network at its starting weights. The caller's random numbers are left as they were."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return (_BUILT_IN | _registered)[name]().cpu().eval()
