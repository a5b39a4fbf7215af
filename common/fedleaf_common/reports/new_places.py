"""Models on the photos of a lab that took no part, as rows for the report and for the terminal."""

from collections import defaultdict

from fedleaf_common.reports.wording import percent, some
from fedleaf_common.results import NetworkFigures, Results, Score

HEADERS = ("Model", "Best guess right", "Gives an answer", "Is then wrong")


def cells(score: Score | NetworkFigures, photos: int) -> list[str]:
    """Return a model's figures on so many photos. The last says how many answers it rests on."""
    sure = round((score.sure_share or 0) * photos)
    wrong = "no answers" if score.sure_accuracy is None else f"{percent(1 - score.sure_accuracy)} of {sure:,}"
    return [percent(score.accuracy), percent(score.sure_share), wrong]


def rows(results: Results, held: str) -> list[list[str]]:
    """Return a row for each model that was tested on a lab that took no part."""
    return [[model, *cells(score, photos)] for model, score, photos in _scores(results, held)]


def lacking(results: Results, held: str) -> list[str]:
    """Return how many of that lab's photos are of classes that the models lack."""
    models = defaultdict(list)
    for model, score, _ in _scores(results, held):
        models[score.lacking].append(model)
    counts = [
        f"{count:,} for {'every model' if len(models) == 1 else some(named, 3)}"
        for count, named in models.items()
        if count
    ]
    return [f"Photos of a class that a model lacks count as wrong: {'; '.join(counts)}."] if counts else []


def _scores(results: Results, held: str) -> list[tuple[str, Score, int]]:
    """Each model's name and figures, and the photos that it was tested on."""
    figures = results.hold_out[held]
    scores = [("The network's model", figures.network, figures.photos)] if figures.network else []
    for name, lab in results.labs.items():
        if trial := lab.hold_out.get(held):
            scores.append((f"{name} (federated)", trial.federated, trial.photos))
            if trial.alone:
                scores.append((f"{name} (alone)", trial.alone, trial.photos))
    return scores
