"""What the page shows: queues of cards, each a photo to decide on with others to compare it to."""

import hashlib
import os
from collections.abc import Sequence, Set
from itertools import islice
from typing import Literal, get_args

from fedleaf_client.data.dataset import Photo
from fedleaf_client.data.labels import folders
from fedleaf_client.review import listing
from fedleaf_client.review.answers import FLATTERY
from fedleaf_client.review.decision_book import Standing
from fedleaf_client.review.ranking import LIKELY, Finding
from fedleaf_client.review.session import Review
from fedleaf_common.storage.files import Record

Queue = Literal["suspects", "unlabelled", "answers", "decided"]

BATCH = 20
"""The cards that the page gets at a time. The ranking learns from the decisions between two batches."""


class Examples(Record):
    """The ids of the photos of one class that are most like a card's."""

    label: str
    photos: list[str]


class Card(Record):
    """A photo with its `standing`, the class under which it is `filed`, and what a model makes of it."""

    id: str
    path: str
    copies: int
    filed: str | None
    standing: Standing
    suggested: str | None
    probability: float | None
    doubt: float | None
    examples: list[Examples]


class Overview(Record):
    """The state of a review. `counts` has the cards left in each queue, and `likely` the suspects that are."""

    lab: str
    classes: list[str]
    counts: dict[Queue, int]
    likely: int
    file: str
    notes: list[str]
    flattery: str = FLATTERY


def id_of(photo: Photo) -> str:
    """A photo's name on the page. A tab that outlives its server can never mean another photo by it."""
    return hashlib.sha256(os.fsencode(photo.path.absolute()) + photo.digest.encode()).hexdigest()[:20]


def overview(review: Review) -> Overview:
    """The state of a review, by its last ranking."""
    queues = {name: _waiting(review, name) for name in get_args(Queue) if name != "answers" or review.answers}
    return Overview(
        lab=review.collection.lab.name,
        classes=review.book.classes,
        counts={name: len(found) for name, found in queues.items()},
        likely=sum((finding.doubt or 0) >= LIKELY for finding in queues["suspects"]),
        file=folders.printable(review.book.file),
        notes=listing.notes(review),
    )


def next_cards(review: Review, queue: Queue, passed: Set[str]) -> list[Card]:
    """The first cards of a queue, apart from those whose ids the page has `passed`."""
    waiting = (finding for finding in _waiting(review, queue) if id_of(finding.photo) not in passed)
    return _cards(review, list(islice(waiting, BATCH)))


def _waiting(review: Review, queue: Queue) -> list[Finding]:
    book = review.book
    if queue == "decided":
        return [Finding(photo) for photo in {(p.original, p.label): p for p in book.decided()}.values()]
    if queue == "answers":
        found = [Finding(answer.photo, answer.label, answer.probability) for answer in review.wrong_answers()]
    else:
        found = review.ranking.suspects if queue == "suspects" else review.ranking.unlabelled
    return [finding for finding in found if not book.standing(finding.photo).decided]


def _cards(review: Review, found: Sequence[Finding]) -> list[Card]:
    book = review.book
    compared = []
    for finding in found:
        labels = (
            finding.suggested,
            book.standing(finding.photo).label,
            book.filed_label(finding.photo),
            finding.second,
        )
        compared.append([label for label in dict.fromkeys(labels) if label][:2])
    wanted = [(finding.photo, label) for finding, labels in zip(found, compared, strict=True) for label in labels]
    similar = iter(review.ranking.similar(wanted))
    return [
        Card(
            id=id_of(finding.photo),
            path=review.collection.shown(finding.photo),
            copies=len(review.collection.copies(finding.photo)) - 1,
            filed=book.filed_label(finding.photo),
            standing=book.standing(finding.photo),
            suggested=finding.suggested,
            probability=finding.probability,
            doubt=finding.doubt,
            examples=[Examples(label=label, photos=list(map(id_of, next(similar)))) for label in labels],
        )
        for finding, labels in zip(found, compared, strict=True)
    ]
