"""What a crop's network model will hold, or why there can be none. This needs no backbone and no photo."""

from collections.abc import Iterable
from dataclasses import dataclass

from fedleaf_client.data.labels.file_index import some
from fedleaf_client.data.labels.lab_file import UNSPECIFIED
from fedleaf_common import remoteness
from fedleaf_common.classes import names
from fedleaf_common.config.ensemble_spec import SOLVED, EnsembleSpec
from fedleaf_common.config.preprocessing import Preparation, Segment
from fedleaf_common.config.recipe import MemberRecipe
from fedleaf_common.errors import FedleafError
from fedleaf_common.results import NetworkCalibration
from fedleaf_common.shared_model import SharedModel


class NoNetworkModelError(FedleafError):
    """A run cannot give a crop a model that is calibrated and declines."""


@dataclass(frozen=True)
class NetworkPlan:
    """A crop's network model, but for its backbones.

    `classes` are the names of its columns by key, and `untrained` those of the listed classes that no lab trained.
    `numbered` are the listed classes that it leaves out, since a bare number means something else in every lab.
    `limit` is the highest remoteness of a familiar photo.
    """

    shared: SharedModel
    calibration: NetworkCalibration
    crop: str
    classes: dict[str, str]
    untrained: dict[str, str]
    numbered: list[str]
    limit: float

    @property
    def members(self) -> dict[str, MemberRecipe]:
        """The shared members by name, in the order of the fusion's weights."""
        backbones = EnsembleSpec(self.shared.recipe).backbones
        return {name: backbones[name] for name in self.calibration.members}

    @property
    def judge(self) -> str:
        """The member that judges familiarity: the first solved one."""
        return next(name for name, member in self.members.items() if member.solved)

    @property
    def preparation(self) -> Preparation:
        """The recipe's preprocessing. A stage that each lab tunes on its photos keeps the recipe's own settings."""
        given = self.shared.recipe.preparation
        stages = (s.model_copy(update={"tune": 0}) if isinstance(s, Segment) else s for s in given.stages)
        return Preparation(size=given.size, stages=tuple(stages))


def plan_for(shared: SharedModel, crop: str, listed: Iterable[str]) -> NetworkPlan:
    """Return the plan of a crop's model with those of the `listed` classes that some lab trained.

    Raises NoNetworkModelError if that model could not decline a picture, or would have nothing to tell apart.
    """
    calibration = _calibration_of(shared)
    by_key: dict[str, str] = {}
    numbered = set()
    for name in listed:
        if names.normalise(name).isdecimal():
            numbered.add(name)
        else:
            by_key.setdefault(names.class_key(crop, name, lab=""), name)
    by_key = dict(sorted(by_key.items()))
    classes = {key: name for key, name in by_key.items() if names.in_sketch(key, shared.trained)}
    if len(classes) < 2:
        raise NoNetworkModelError(_too_few_classes(crop, list(classes.values()), has_numbers=bool(numbered)))
    limit = remoteness.limit(calibration.remoteness, crop)
    if limit is None:
        raise NoNetworkModelError(
            f"No lab of this run scored {remoteness.MIN_PHOTOS} validation photos {of_crop(crop)}, so a model could "
            "not tell when to decline. Have a lab with more of them take part in the next run."
        )
    untrained = {key: name for key, name in by_key.items() if key not in classes}
    return NetworkPlan(shared, calibration, crop, classes, untrained, sorted(numbered), limit)


def of_crop(crop: str) -> str:
    """Return "of potato", or the like for the labs that give no crop."""
    return "without a crop" if names.normalise(crop) == UNSPECIFIED else f"of {crop}"


def _calibration_of(shared: SharedModel) -> NetworkCalibration:
    if not any(name.endswith(SOLVED) for name in shared.pins):
        raise NoNetworkModelError(
            "This run shares no solved member, so a model without a lab's photos could not decline any picture. Run "
            "again with the recipe default or fast, and with labs that use neither --local-heads nor --epsilon."
        )
    if shared.calibration is None:
        raise NoNetworkModelError(
            "Too few labs gave validation figures at the end of this run to calibrate a model. Those with "
            "--local-heads or --epsilon give none. Run again with more labs that stay to the end."
        )
    if not EnsembleSpec(shared.recipe).backbones.keys() >= shared.pins.keys():
        raise NoNetworkModelError(
            "The members that the labs shared are not those of the run's recipe. Run again with one recipe for all."
        )
    return shared.calibration


def _too_few_classes(crop: str, trained: list[str], *, has_numbers: bool) -> str:
    found = f"only {some(trained)}" if trained else "none"
    problem = f"Of the classes {of_crop(crop)}, the shared model knows {found}, and a model needs two."
    if has_numbers:
        return f"{problem} A bare number means something else in every lab: give those classes names, and run again."
    return (
        f"{problem} Check that the labs spell the crop and the classes alike. A lab adds none if it has --local-heads "
        "or --epsilon, or if its validation counts were never summed."
    )
