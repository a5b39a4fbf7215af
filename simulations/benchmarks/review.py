"""The measurements in docs/review.md.

    python -m benchmarks.review photos LEAVES [--recipe NAME]
    python -m benchmarks.review scale PHOTOS

Each prints one JSON object. cleanlab is compared if it is installed.
"""

import importlib
import importlib.util
import json
import resource
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, stdev

import numpy as np
import typer

from benchmarks.scenarios import CROPS
from fedleaf_client.data.dataset import Photo
from fedleaf_client.data.scanning import cache_folder
from fedleaf_client.review import doubts
from fedleaf_client.review.cards import BATCH
from fedleaf_client.review.collection import Collection, read_collection
from fedleaf_client.review.coordinates import Locator, coordinates, recipe_for
from fedleaf_client.review.decision_book import Standing
from fedleaf_client.review.ranking import LIKELY, Ranking
from fedleaf_client.review.ridge import Ridge
from fedleaf_client.training.cache import FEATURES_FOLDER
from fedleaf_common.arrays import Floats
from fedleaf_common.config.settings import Settings
from fedleaf_common.progress import Progress

_SWAPPED = 0.1
_SEEDS = {20: 20, 60: 10, None: 5}
"""By the photos of each class, how many labs are drawn. None takes all the photos."""
_TEACHING_SEEDS = 10
_LABELLED = 5
_OFFERED = 60
_TESTED = 30
_BATCHES = 4
_WIDTH = 7008
_CLASSES = 20

app = typer.Typer()
Figures = Iterator[tuple[str, float]]


@app.command()
def photos(leaves: Path, recipe: str = "default") -> None:
    """Swap labels and find them, and label photos in the offered order and in a random one, on each crop."""
    progress = Progress()
    locator = Locator(recipe_for(recipe, None), Settings(), cache_folder() / FEATURES_FOLDER, progress)
    figures: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for crop, pattern in CROPS.items():
        with tempfile.TemporaryDirectory() as scratch:
            for folder in leaves.resolve().glob(pattern):
                Path(scratch, folder.name).symlink_to(folder)
            whole = read_collection(Path(scratch), [], progress)
            for name, value in _trials(whole, locator):
                figures[name][crop].append(value)
    print(json.dumps({name: _summary(by_crop) for name, by_crop in figures.items()}, indent=1))


@app.command()
def scale(count: int) -> None:
    """Time the ranking of so many photos, on generated features of the default recipe's width."""
    labels = np.arange(count) % _CLASSES
    centres = np.random.default_rng(0).standard_normal((_CLASSES, _WIDTH), np.float32)

    def features(rows: slice) -> Floats:
        noise = np.random.default_rng(rows.start).standard_normal((len(labels[rows]), _WIDTH), np.float32)
        return np.asarray(centres[labels[rows]] + 5 * noise)

    started = time.process_time()
    points = coordinates(features, count)
    located = time.process_time()
    doubts.weigh(Ridge(points, np.arange(count), range(count)), labels, np.zeros(count, bool))
    seconds = {"coordinates": round(located - started, 1), "ranking": round(time.process_time() - located, 1)}
    peak_gb = round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, 2)
    print(json.dumps({"cpu_seconds": seconds, "peak_gb": peak_gb}))


def _trials(whole: Collection, locator: Locator) -> Figures:
    points = locator.locate(whole.pictures)
    yield "likely wrong, with no label swapped", len(_likely(_ranked(whole, points, whole.photos))) / len(whole.photos)
    for size, seeds in _SEEDS.items():
        for seed in range(seeds):
            rng = np.random.default_rng(seed)
            lab = _lab_of(whole, [photo for own in _shuffled(whole, whole.photos, rng) for photo in own[:size]])
            for name, value in _swaps_found(lab, locator.locate(lab.pictures) if size else points, rng):
                yield f"{size or 'all'} a class: {name}", value
    for seed in range(_TEACHING_SEEDS):
        yield from _taught(whole, locator, np.random.default_rng(seed))


def _swaps_found(lab: Collection, points: Floats, rng: np.random.Generator) -> Figures:
    """The share of swapped labels that is among as many top suspects, by each way of ranking them."""
    classes = len(lab.lab.classes)
    places = set(rng.choice(len(lab.photos), round(_SWAPPED * len(lab.photos)), replace=False).tolist())
    filed = [
        replace(photo, label=(photo.label + int(rng.integers(1, classes))) % classes) if place in places else photo
        for place, photo in enumerate(lab.photos)
    ]
    truth = {lab.photos[place].path: lab.lab.classes[lab.photos[place].label].label for place in places}
    ranking = _ranked(lab, points, filed)
    top = [suspect for suspect in ranking.suspects[: len(truth)] if suspect.photo.path in truth]
    yield "fedleaf", len(top) / len(truth)
    yield "suggestion is right", fmean(suspect.suggested == truth[suspect.photo.path] for suspect in top)
    yield "in the whole list", sum(suspect.photo.path in truth for suspect in ranking.suspects) / len(truth)
    yield "share of photos listed", len(ranking.suspects) / len(filed)
    for name, order in _other_orders(ranking):
        yield name, sum(ranking.photos[place].path in truth for place in order[: len(truth)]) / len(truth)


def _other_orders(ranking: Ranking) -> Iterator[tuple[str, Sequence[int]]]:
    """The labelled photos' places, the most suspect first: after one pass, and by cleanlab on the final scores."""
    first = doubts.weigh(ranking.ridge, ranking.labels, np.zeros(len(ranking.labels), bool), passes=0)
    yield "first pass only", np.argsort(-first.doubts).tolist()
    if ranking.beliefs and importlib.util.find_spec("cleanlab"):
        cleanlab = importlib.import_module("cleanlab")
        given = ranking.labels, ranking.beliefs.probabilities
        for method in ("self_confidence", "normalized_margin"):
            scores = cleanlab.rank.get_label_quality_scores(*given, method=method)
            yield f"cleanlab {method}", np.argsort(scores).tolist()
        issues = cleanlab.filter.find_label_issues(*given, return_indices_ranked_by="self_confidence", n_jobs=1)
        yield "cleanlab find_label_issues", issues


def _taught(whole: Collection, locator: Locator, rng: np.random.Generator) -> Figures:
    """The accuracy on held-out pictures after each batch of labels, in the offered order and in a random one."""
    by_class = _shuffled(whole, whole.pictures, rng)
    tested = {photo for own in by_class for photo in own[:_TESTED]}
    start = {photo for own in by_class for photo in own[_TESTED : _TESTED + _LABELLED]}
    lab = _lab_of(whole, [photo for own in by_class for photo in own[: _TESTED + _LABELLED + _OFFERED]])
    points = locator.locate(lab.pictures)
    names = {photo: lab.lab.classes[photo.label].label for photo in lab.photos}
    accuracy = {}
    for order in ("offered", "random"):
        known = set(start)
        for batch in range(_BATCHES + 1):
            standings = [Standing(names[p] if p in known else None, p in known or p in tested) for p in lab.photos]
            ranking = Ranking(lab, points, standings)
            assert ranking.beliefs
            answers = zip(lab.pictures, ranking.beliefs.scores.argmax(1), strict=True)
            accuracy[order, batch] = fmean(ranking.classes[best] == names[p] for p, best in answers if p in tested)
            yield f"accuracy after {batch * BATCH} labels: {order}", accuracy[order, batch]
            if order == "offered":
                known |= {finding.photo for finding in ranking.unlabelled[:BATCH]}
            else:
                waiting = [photo for photo in lab.photos if photo not in known and photo not in tested]
                known |= {waiting[place] for place in rng.permutation(len(waiting))[:BATCH]}
    for batch in range(1, _BATCHES + 1):
        yield f"accuracy after {batch * BATCH} labels: gain", accuracy["offered", batch] - accuracy["random", batch]


def _shuffled(whole: Collection, among: Sequence[Photo], rng: np.random.Generator) -> list[list[Photo]]:
    """Each class's photos in a random order."""
    mixed = [among[place] for place in rng.permutation(len(among))]
    return [[photo for photo in mixed if photo.label == label] for label in range(len(whole.lab.classes))]


def _lab_of(whole: Collection, chosen: Sequence[Photo]) -> Collection:
    kept = set(chosen)
    return replace(whole, photos=[photo for photo in whole.photos if photo in kept])


def _ranked(lab: Collection, points: Floats, filed: Sequence[Photo]) -> Ranking:
    return Ranking(lab, points, [Standing(lab.lab.classes[photo.label].label, decided=False) for photo in filed])


def _likely(ranking: Ranking) -> list[Photo]:
    return [suspect.photo for suspect in ranking.suspects if (suspect.doubt or 0) >= LIKELY]


def _summary(by_crop: dict[str, list[float]]) -> dict[str, float]:
    """Each crop's mean, and the mean over crops with its standard error over seeds."""
    by_seed = list(map(fmean, zip(*by_crop.values(), strict=True)))
    error = stdev(by_seed) / len(by_seed) ** 0.5 if len(by_seed) > 1 else 0
    summary = {crop: fmean(values) for crop, values in by_crop.items()} | {"mean": fmean(by_seed), "error": error}
    return {name: round(value, 3) for name, value in summary.items()}


if __name__ == "__main__":
    app()
