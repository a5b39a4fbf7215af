"""A lab whose classes are colours, and a review of it that needs no backbone."""

import numpy as np
import pytest

from fedleaf_client.review.collection import read_collection
from fedleaf_client.review.coordinates import coordinates
from fedleaf_client.review.decision_book import DecisionBook
from fedleaf_client.review.session import Review
from fedleaf_common.progress import Progress
from reviewing import BLOTCH, paint


@pytest.fixture(autouse=True)
def own_data_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_data_path", lambda *_, **__: tmp_path / "data")


@pytest.fixture
def lab(tmp_path):
    """Three classes of twelve photos. `healthy/wrong.png` shows rust, and so does `unlabelled/new.png`."""
    root = tmp_path / "lab"
    for folder, colour in {"leaf_rust": "rust", "healthy": "healthy", BLOTCH: "blotch"}.items():
        for number in range(12):
            paint(root / folder / f"{number}.png", colour)
    paint(root / "healthy/wrong.png", "rust")
    paint(root / "unlabelled/new.png", "rust")
    return root


@pytest.fixture
def review_of():
    """Opens a review in which a photo's features are its pixels."""

    def opened(path, *unlabelled):
        collection = read_collection(path, unlabelled, Progress())
        pixels = np.array([np.ravel(photo.open(24).resize((8, 8))) for photo in collection.pictures], np.float32)
        return Review(collection, DecisionBook(collection), coordinates(pixels.__getitem__, len(pixels)))

    return opened
