"""Photos that are told apart by their colour, and the steps of a review."""

from PIL import Image

from browsing import COLOURS
from fedleaf_client.review.decision_book import Standing
from support import noise, put

BLOTCH = "=purple <img src=x> é"


def paint(path, colour):
    """Save a picture of one of the `COLOURS`, under noise that no other path gets."""
    return put(path, Image.blend(noise(*path.parts[-2:]), Image.new("RGB", (24, 24), COLOURS[colour]), 0.5))


def photo_at(review, path):
    """The photo that is shown under a path."""
    return next(photo for photo in review.collection.photos if review.collection.shown(photo) == str(path))


def decide(review, path, label, decided=True):
    """Give a photo a class, or with None leave it out."""
    photo = photo_at(review, path)
    review.book.record(photo, Standing(label, decided), review.book.standing(photo))
