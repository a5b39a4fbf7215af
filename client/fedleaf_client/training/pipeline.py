"""One recipe set up for one lab's photos."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fedleaf_client.data.dataset import Photo
from fedleaf_client.imaging import preparation
from fedleaf_client.imaging.oversampling import extra_samples
from fedleaf_client.imaging.views import ViewTransform
from fedleaf_common.config.preprocessing import Segment
from fedleaf_common.config.recipe import MemberRecipe, Recipe
from fedleaf_common.errors import FedleafError

_ONE_PHOTO_STAGES = frozenset(
    {
        "adaptive_threshold",
        "bilateral",
        "clahe",
        "custom",
        "decorrelation",
        "gamma",
        "leaf_crop",
        "median",
        "segment",
        "wiener",
    }
)
"""The preprocessing stages whose output is known to depend on one photo only, so long as they are not tuned."""


@dataclass(frozen=True)
class DataPipeline:
    """How a recipe shows photos, and the samples that it adds to balance the classes."""

    recipe: Recipe
    transform: ViewTransform
    extra: list[Photo]


def pipeline_for(
    recipe: Recipe, backbones: Mapping[str, MemberRecipe], photos: Sequence[Photo], seed: int
) -> DataPipeline:
    """A recipe's pipeline for a lab. `photos` are the training photos, the only ones that may shape a stage."""
    steps = preparation.tuned_on(recipe.preparation, photos, seed)
    solved_views = {name: member.views for name, member in backbones.items() if member.solved}
    transform = ViewTransform(steps, recipe.augmentation, seed, list(backbones), solved_views)
    return DataPipeline(recipe, transform, extra_samples(photos, recipe.balance, steps.size, seed))


def require_private_stages(recipe: Recipe, lab: str) -> None:
    """Refuse a recipe in which one photo may shape what another gives, which differential privacy cannot bound."""
    mixing = [f"balance.{name}" for name, used in sorted(recipe.balance) if used]
    for stage in recipe.preprocess:
        if stage.stage not in _ONE_PHOTO_STAGES:
            mixing.append(f"the stage {stage.stage}")
        elif isinstance(stage, Segment) and stage.tune:
            mixing.append("a segment's tune")
    if mixing:
        raise FedleafError(
            f"The recipe of {lab} mixes photos in {' and '.join(mixing)}, which --epsilon cannot cover. "
            "Switch that off in a copy of the recipe."
        )
