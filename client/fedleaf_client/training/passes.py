"""Passing views through trunks, while other threads decode and augment the next ones."""

import copy
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple, TypeVar

from torch import Tensor

from fedleaf_client.data.dataset import decoding_once
from fedleaf_client.imaging.views import PLAIN, View, ViewTransform
from fedleaf_client.training.trunks import TrunkRunner
from fedleaf_common.arrays import Pixels
from fedleaf_common.config.preprocessing import Custom

T = TypeVar("T")
R = TypeVar("R")

_PHOTOS_AHEAD = 4
"""For each thread. It bounds the memory of those that wait."""


class Output(NamedTuple):
    """What a trunk made of a view."""

    view: View
    runner: TrunkRunner
    features: Tensor


class _Picture(NamedTuple):
    """A view's pixels, with the output of those trunks that ran on the thread that made them."""

    view: View
    pixels: Pixels
    features: dict[TrunkRunner, Tensor]


class _OwnTransforms(threading.local):
    """Each thread's copies of the transforms, since one that augments holds its random state."""

    def __init__(self) -> None:
        self._copies: dict[ViewTransform, ViewTransform] = {}

    def pixels(self, view: View) -> Pixels:
        """A view's pixels."""
        if view.number == PLAIN:
            return view.transform.pixels(view.photo, PLAIN)
        if view.transform not in self._copies:
            self._copies[view.transform] = copy.deepcopy(view.transform)
        return self._copies[view.transform].pixels(view.photo, view.number)


def outputs_of(work: Mapping[View, Sequence[TrunkRunner]], threads: int) -> Generator[Output, None, None]:
    """Each view's output from each of its runners. A photo is decoded once for all its views."""
    transforms = _OwnTransforms()

    def pictures_of(views: list[View]) -> list[_Picture]:
        with decoding_once():
            made = {view: transforms.pixels(view) for view in views}
        return [
            _Picture(view, pixels, {runner: runner.run([pixels])[0] for runner in work[view] if runner.is_threaded})
            for view, pixels in made.items()
        ]

    by_photo = defaultdict(list)
    for view in work:
        by_photo[view.photo.digest].append(view)
    waiting: dict[TrunkRunner, list[_Picture]] = defaultdict(list)
    with closing(_ahead(pictures_of, by_photo.values(), 1 if _has_custom_stage(work) else threads)) as photos:
        for picture in (picture for pictures in photos for picture in pictures):
            for runner in work[picture.view]:
                if runner.is_threaded:
                    yield Output(picture.view, runner, picture.features[runner])
                    continue
                waiting[runner].append(picture)
                if len(waiting[runner]) == runner.batch:
                    yield from _batch_outputs(runner, waiting.pop(runner))
    for runner, pictures in waiting.items():
        yield from _batch_outputs(runner, pictures)


def _batch_outputs(runner: TrunkRunner, pictures: Sequence[_Picture]) -> list[Output]:
    rows = runner.run([picture.pixels for picture in pictures])
    return [Output(picture.view, runner, row) for picture, row in zip(pictures, rows, strict=True)]


def _has_custom_stage(views: Iterable[View]) -> bool:
    """Whether a user's function takes part, which need not be safe to call from two threads at once."""
    transforms = {view.transform for view in views}
    return any(isinstance(stage, Custom) for transform in transforms for stage in transform.preparation.stages)


def _ahead(function: Callable[[T], R], items: Iterable[T], threads: int) -> Generator[R, None, None]:
    """The function's result for each item, in order, worked out by threads that keep a bounded lead."""
    pool = ThreadPoolExecutor(threads)
    begun: deque[Future[R]] = deque()
    try:
        for item in items:
            begun.append(pool.submit(function, item))
            if len(begun) > _PHOTOS_AHEAD * threads:
                yield begun.popleft().result()
        while begun:
            yield begun.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
