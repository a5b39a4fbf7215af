"""One recipe set up for one lab's photos."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fedleaf_client.data.dataset import Photo
from fedleaf_client.imaging import preparation
from fedleaf_client.imaging.oversampling import extra_samples
from fedleaf_client.imaging.views import ViewTransform
from fedleaf_common.config.preprocessing import Segment
from fedleaf_common.config.recipe import Recipe
from fedleaf_common.errors import FedleafError


@dataclass(frozen=True)
class DataPipeline:
    """How a recipe shows photos, and the samples that it adds to balance the classes."""

    recipe: Recipe
    transform: ViewTransform
    extra: list[Photo]


def pipeline_for(recipe: Recipe, backbones: Iterable[str], photos: Sequence[Photo], seed: int) -> DataPipeline:
    """`photos` are the training photos, the only ones that may shape a stage."""
    steps = preparation.tuned_on(recipe.preparation, photos, seed)
    transform = ViewTransform(steps, recipe.augmentation, seed, list(backbones))
    return DataPipeline(recipe, transform, extra_samples(photos, recipe.balance, steps.size, seed))


def require_private_stages(recipe: Recipe, lab: str) -> None:
    """Differential privacy bounds each photo's own effect, so no stage may let one photo shape what another gives."""
    tuning = any(isinstance(stage, Segment) and stage.tune for stage in recipe.preprocess)
    stages = {"balance.smote": recipe.balance.smote, "balance.tiles": recipe.balance.tiles, "a segment's tune": tuning}
    if mixing := [name for name, used in stages.items() if used]:
        raise FedleafError(
            f"The recipe of {lab} mixes photos in {' and '.join(mixing)}, which --epsilon cannot cover. "
            "Switch that off in a copy of the recipe."
        )
