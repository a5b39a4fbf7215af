"""A review as `fedleaf review --json` prints it."""

from fedleaf_client.data.dataset import Photo
from fedleaf_client.data.labels.file_index import some
from fedleaf_client.review.session import Review
from fedleaf_common.storage.files import Record, Stored


class Entry(Record):
    """A photo with the class that a model gives it, and the photos of that class that are most `similar`."""

    path: str
    label: str | None
    suggested: str | None
    probability: float | None
    similar: list[str]
    copies: list[str]


class Suspect(Entry):
    """A photo whose label is wrong with the chance `doubt`."""

    doubt: float


class WrongAnswer(Entry):
    """A test photo to which a run's model gave the `suggested` class."""

    sure: bool


class Listing(Stored):
    """All that a review offers, the most pressing first. Paths start at the lab's folder."""

    lab: str
    suspects: list[Suspect]
    unlabelled: list[Entry]
    wrong_answers: list[WrongAnswer] | None
    decided: int
    notes: list[str]


def listing(review: Review) -> Listing:
    """The listing of a review."""
    collection = review.collection
    ranking = review.ranking
    wrong = review.wrong_answers()

    def entries(found: list[tuple[Photo, str | None, float | None]]) -> list[Entry]:
        similar = ranking.similar([(photo, suggested) for photo, suggested, _ in found])
        return [
            Entry(
                path=collection.shown(photo),
                label=review.book.standing(photo).label,
                suggested=suggested,
                probability=probability,
                similar=list(map(collection.shown, alike)),
                copies=[collection.shown(copy) for copy in collection.copies(photo) if copy is not photo],
            )
            for (photo, suggested, probability), alike in zip(found, similar, strict=True)
        ]

    suspects = zip(entries([finding[:3] for finding in ranking.suspects]), ranking.suspects, strict=True)
    answers = zip(entries([answer[:3] for answer in wrong]), wrong, strict=True)
    wrong_answers = [WrongAnswer(**dict(entry), sure=answer.sure) for entry, answer in answers]
    return Listing(
        lab=collection.lab.name,
        suspects=[Suspect(**dict(entry), doubt=finding.doubt or 0) for entry, finding in suspects],
        unlabelled=entries([finding[:3] for finding in ranking.unlabelled]),
        wrong_answers=None if review.answers is None else wrong_answers,
        decided=len(review.book.decided()),
        notes=notes(review),
    )


def notes(review: Review) -> list[str]:
    """What the review cannot check or use."""
    lines = []
    if len(review.ranking.classes) < 2:
        lines.append("Labels can be checked and suggested once two classes have photos.")
    elif review.ranking.unchecked:
        lines.append(f"Not checked, since they have only one picture or plant: {some(review.ranking.unchecked)}.")
    if review.book.unused:
        lines.append(f"Some decisions no longer apply ({review.book.unused:,}). `fedleaf inspect` says why.")
    return lines
