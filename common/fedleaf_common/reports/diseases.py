"""How a model does on each class: what it confuses, how often it answers, and how often it is then right."""

from typing import NamedTuple

from fedleaf_common.reports.wording import counted, readable
from fedleaf_common.results import Evaluation

_MOST_CONFUSIONS = 4


class Answered(NamedTuple):
    """Of a class's `photos`, those that the model was `sure` of, and those of them that it got `right`."""

    label: str
    photos: int
    sure: int
    right: int


def answered(evaluation: Evaluation) -> list[Answered]:
    """Return the counts of each class that has photos. Results of 0.3.0 and earlier have none."""
    rows = []
    for label, figures in evaluation.per_class.items():
        if figures.sure_share is not None:
            sure = round(figures.sure_share * figures.photos)
            rows.append(Answered(label, figures.photos, sure, round((figures.sure_accuracy or 0) * sure)))
    return rows


def confusions(evaluation: Evaluation) -> list[str]:
    """Return the commonest mistakes in words, sure or not, and how many others there are."""
    labels = list(evaluation.per_class)
    mistakes = [
        (count, labels[truth], labels[answer], sum(row))
        for truth, row in enumerate(evaluation.confusion)
        for answer, count in enumerate(row)
        if count and answer != truth
    ]
    mistakes.sort(key=lambda mistake: -mistake[0])
    lines = [
        f"“{readable(truth)}” was taken for “{readable(answer)}” in {count:,} of its {counted(photos, 'photo')}."
        for count, truth, answer, photos in mistakes[:_MOST_CONFUSIONS]
    ]
    if others := sum(count for count, *_ in mistakes[_MOST_CONFUSIONS:]):
        lines.append(f"Other mistakes: {others:,}.")
    return lines or ["No class was taken for another."]
