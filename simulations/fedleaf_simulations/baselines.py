"""The methods to compare fedleaf's with. Each is the same run, with as little changed as makes it that method."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from fedleaf_client.data.dataset import Dataset
from fedleaf_client.training.batches import round_size
from fedleaf_common.config.ensemble_spec import EnsembleSpec
from fedleaf_common.config.experiment import Baseline
from fedleaf_common.config.recipe import Recipe
from fedleaf_common.config.settings import Settings
from fedleaf_common.errors import FedleafError

POOL = ".pooled"
"""The lab that holds all photos, and is the only one to train."""

_WHOLE_RATE = 2e-4


def settled(settings: Settings) -> Settings:
    """The settings with those that their method implies. Refuses those that the method cannot go with."""
    method = settings.method
    if settings.masking and method in ("pooled", "median"):
        raise _conflict(method, "--masking, since it needs each lab's own values")
    if settings.epsilon and method in ("pooled", "fedprox-local-heads", "whole", "median"):
        raise _conflict(method, "--epsilon")
    if method == "pooled" and (settings.local_heads or settings.share < 1 or settings.dropouts):
        raise _conflict(method, "--local-heads, --share or --dropouts")
    if method in ("fedavg-local-heads", "fedprox-local-heads"):
        return settings.model_copy(update={"local_heads": True, "max_server_step": 1.0})
    return settings.model_copy(update={"alone": settings.alone or method == "alone"})


def usual_recipe(methods: Collection[Baseline], *, alters_training: bool = False) -> str:
    """The recipe of a run that names none. Strategies, hooks and most baselines are made for training by gradients."""
    return "tuned" if alters_training or not {*methods} <= {"fedleaf", "alone", "pooled"} else "default"


def whole(spec: EnsembleSpec) -> EnsembleSpec:
    """The same ensemble with every layer of each trained backbone trained, at a rate that the early layers bear."""

    def uncut(recipe: Recipe) -> Recipe:
        members = []
        for member in recipe.members:
            rate = min(member.learning_rate, _WHOLE_RATE)
            change = {} if member.solved else {"whole": True, "max_weights": None, "learning_rate": rate}
            members.append(member.model_copy(update=change))
        return recipe.model_copy(update={"members": tuple(members)})

    return EnsembleSpec(uncut(spec.own), spec.common and uncut(spec.common))


def pool(labs: Sequence[Dataset], specs: Sequence[EnsembleSpec], rounds: int) -> tuple[Dataset, EnsembleSpec]:
    """One lab with all the labs' classes and photos, and as many steps a round as they take together."""
    if len(set(specs)) > 1 or specs[0].common:
        raise FedleafError("--method pooled needs one recipe for all labs. Give --recipe.")
    classes = dict(sorted({leaf_class.key: leaf_class for lab in labs for leaf_class in lab.classes}.items()))
    labels = {key: label for label, key in enumerate(classes)}
    on_validation = any(lab.trains_on_validation for lab in labs)
    photos = [
        replace(photo, label=labels[lab.classes[photo.label].key])
        for lab in labs
        for photo in lab.photos
        if photo.side == "train" or (photo.side == "validation" and lab.trains_on_validation == on_validation)
    ]
    photos.sort(key=lambda photo: (photo.digest, photo.label))
    together = replace(
        labs[0], name=POOL, classes=tuple(classes.values()), photos=tuple(photos), trains_on_validation=on_validation
    )
    recipe = specs[0].own
    total = sum(round_size(len(lab.on("train")), recipe.training, rounds)[0] for lab in labs)
    steps = {"min_steps": total, "max_steps": total}
    return together, EnsembleSpec(recipe.model_copy(update={"training": recipe.training.model_copy(update=steps)}))


def _conflict(method: str, other: str) -> FedleafError:
    return FedleafError(f"--method {method} does not go with {other}. Leave one of them out.")
