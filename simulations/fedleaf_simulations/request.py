"""What a simulation was asked to do, and the combinations that are refused before any work."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from flwr.serverapp.strategy import Strategy

from fedleaf_client.models import registry
from fedleaf_client.training.hooks import TrainingHook
from fedleaf_common.config.preprocessing import Custom
from fedleaf_common.config.recipe import Recipe
from fedleaf_common.config.settings import Settings
from fedleaf_common.errors import FedleafError
from fedleaf_server import strategies
from fedleaf_simulations.sites import Resplit


@dataclass(frozen=True)
class SimulationRequest:
    """All that was asked for. Without its `strategy`, it is what a worker on another machine is sent.

    `recipe` stands in for the one that the settings name. A run that is one of a series, as in a comparison, may split
    the photos by its own `resplit`, and may be given a `cache` folder that it leaves for the next.
    """

    photos: Sequence[Path]
    out: Path
    settings: Settings
    start_from: Path | None = None
    generated: bool = False
    recipe: Recipe | None = None
    resplit: Resplit | None = None
    cache: Path | None = None
    strategy: Strategy | None = None
    hook: TrainingHook | None = None

    @property
    def alters_training(self) -> bool:
        """Whether it has a strategy or a hook."""
        return bool(self.strategy or self.hook or self.settings.strategy)


def require_coherent(request: SimulationRequest) -> None:
    """Refuse a request whose parts do not go together."""
    if request.start_from and request.start_from.resolve() == request.out.resolve():
        raise FedleafError("--from and --out name the same folder. Give the new season its own --out.")
    strategies.require_usable(request.strategy, request.settings)
    if request.hook:
        _require_usable_hook(request.hook, request.settings)


def require_known_to_ray(recipe: Recipe) -> None:
    """Refuse a recipe that names something registered in this process, which Ray's workers do not have."""
    for backbone in recipe.backbones:
        if registry.is_registered(backbone):
            raise _not_on_ray(f"the registered backbone {backbone}")
    for stage in recipe.preprocess:
        if isinstance(stage, Custom):
            raise _not_on_ray(f"the registered stage {stage.name}")


def _require_usable_hook(hook: TrainingHook, settings: Settings) -> None:
    if settings.on_ray:
        raise _not_on_ray("a hook")
    if settings.epsilon:
        raise FedleafError(
            "A hook does not go with epsilon: it could undo the clipping and noise that differential privacy rests on. "
            "Leave one of them out."
        )
    if hook.stateful and settings.masking:
        raise FedleafError(
            "A stateful hook does not go with masking: its tensors would be averaged unmasked. Leave one of them out."
        )
    if settings.method in ("pooled", "fedprox-local-heads"):
        raise FedleafError(
            f"A hook does not go with the method {settings.method}, which sets how labs train. Leave one of them out."
        )


def _not_on_ray(thing: str) -> FedleafError:
    return FedleafError(f"Ray's workers are other processes, and do not have {thing}. Leave out ray and ray_address.")
