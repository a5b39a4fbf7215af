"""One review of a lab: its photos, the decisions so far, and what deserves a look next."""

from collections.abc import Sequence
from pathlib import Path

from fedleaf_client.data.scanning import cache_folder
from fedleaf_client.review import coordinates
from fedleaf_client.review.answers import Answer, answers_of
from fedleaf_client.review.collection import Collection, read_collection
from fedleaf_client.review.decision_book import DecisionBook
from fedleaf_client.review.ranking import Ranking
from fedleaf_client.training.cache import FEATURES_FOLDER
from fedleaf_common.arrays import Floats
from fedleaf_common.config.settings import Settings
from fedleaf_common.progress import Progress


class Review:
    """A lab under review. `points` locates its pictures, and `answers` are those of a run, if one was given."""

    def __init__(
        self, collection: Collection, book: DecisionBook, points: Floats, answers: Sequence[Answer] | None = None
    ) -> None:
        self.collection = collection
        self.book = book
        self.answers = answers
        self._points = points
        self.ranking = Ranking(collection, points, list(map(book.standing, collection.photos)))

    def rank_again(self) -> None:
        """Let the ranking learn from the decisions that have been made since the last."""
        self.book.refresh()
        standings = list(map(self.book.standing, self.collection.photos))
        if standings != self.ranking.standings:
            self.ranking = Ranking(self.collection, self._points, standings)

    def wrong_answers(self) -> list[Answer]:
        """The run's answers that differ from the photo's present label."""
        answers = self.answers or ()
        return [answer for answer in answers if self.book.standing(answer.photo).label not in (None, answer.label)]


def open_review(
    path: Path, unlabelled: Sequence[Path], run: Path | None, settings: Settings, progress: Progress
) -> Review:
    """Read and rank a lab's photos, with more folders of `unlabelled` ones, and the answers of a `run`."""
    if settings.recipe:
        coordinates.recipe_for(settings.recipe, None)  # Refused before any photo is read.
    collection = read_collection(path, unlabelled, progress)
    book = DecisionBook(collection)
    recipe = coordinates.recipe_for(settings.recipe, collection.lab.recipe)
    answers = answers_of(run, path, collection, book.classes, progress) if run else None
    keeper = run if run and (run / FEATURES_FOLDER).is_dir() else cache_folder()  # A lab's home has its own cache.
    points = coordinates.Locator(recipe, settings, keeper / FEATURES_FOLDER, progress).locate(collection.pictures)
    return Review(collection, book, points, answers)
