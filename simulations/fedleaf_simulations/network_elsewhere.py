"""The network's models on the photos of the labs that took no part."""

from collections.abc import Mapping, Sequence

from fedleaf_client.data.dataset import Dataset, Photo
from fedleaf_client.data.other_labs import TestSet
from fedleaf_client.ensemble.elsewhere import Answer, Answers
from fedleaf_common.classes.names import normalise
from fedleaf_common.results import HoldOut, Results, Score
from fedleaf_simulations.network import CropModel, crop_models
from fedleaf_simulations.setup import Simulation


def with_hold_out(results: Results, simulation: Simulation) -> Results:
    """Return a run's results with the figures of each held-out lab."""
    if not simulation.held_out:
        return results
    assert results.lineage is not None
    models = {normalise(crop): model for crop, model in crop_models(simulation, results.lineage)[0].items()}
    hold_out = {lab.name: HoldOut(photos=len(lab.photos), network=_score(models, lab)) for lab in simulation.held_out}
    return results.model_copy(update={"hold_out": hold_out})


def _score(models: Mapping[str, CropModel], lab: Dataset) -> Score | None:
    """The figures when each photo goes to its crop's model, or None if one of the crops has no model."""
    test_set = TestSet.of(lab)
    crops = {case.crop for case in test_set.cases}
    if not crops <= models.keys():
        return None
    known: dict[str, Answer] = {}
    for crop in sorted(crops):
        photos = list(test_set.of_crops({crop}).values())
        known |= zip((photo.digest for photo in photos), _answers(models[crop], photos), strict=True)
    return Answers([key for crop in crops for key in models[crop].keys], known).score(test_set.cases)


def _answers(model: CropModel, photos: Sequence[Photo]) -> list[Answer]:
    probabilities, sure = model.answers(photos)
    keys = model.keys
    return [Answer(keys[column], bool(flag)) for column, flag in zip(probabilities.argmax(-1), sure, strict=True)]
