"""Which views a lab trains on in a round: a pure function of its photos, the round and the seed."""

import math
from collections.abc import Sequence

import numpy as np

from fedleaf_client.data.dataset import Photo
from fedleaf_client.data.digests import first_view
from fedleaf_common.config.recipe import Recipe, Training
from fedleaf_common.seeds import derive_seed


def round_size(photos: int, training: Training, rounds: int) -> tuple[int, int]:
    """A round's batches, and the photos that they show in all. The run's `rounds` show every photo at least once."""
    one_pass = math.ceil(photos / training.batch_size)
    steps = max(min(one_pass, training.max_steps), training.min_steps, math.ceil(one_pass / rounds))
    return steps, photos if steps == one_pass else steps * min(training.batch_size, photos)


def round_batches(
    photos: Sequence[Photo], recipe: Recipe, round_number: int, rounds: int, seed: int
) -> list[list[tuple[Photo, int]]]:
    """Batches of (photo, view number), of near-equal size, from an endless series of shuffled passes.

    Each pass shows a photo's next view. A lab too large for one pass a round goes on where the last round stopped.
    """
    count = len(photos)
    steps, length = round_size(count, recipe.training, rounds)
    passes, places = np.divmod(np.arange((round_number - 1) * length, round_number * length), count)
    orders = {p: np.random.default_rng(derive_seed(seed, p)).permutation(count) for p in set(passes.tolist())}
    views = []
    for current, place in zip(passes.tolist(), places.tolist(), strict=True):
        photo = photos[orders[current][place]]
        views.append((photo, (first_view(photo.digest) + current) % recipe.augmentation.views))
    return [[views[i] for i in batch] for batch in np.array_split(np.arange(length), steps)]
