"""Making several labs of one folder's photos, for experiments. Copies and plots always stay together."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedleaf_client.data import split
from fedleaf_client.data.dataset import Dataset, Photo
from fedleaf_client.data.labels.lab_file import UNSPECIFIED
from fedleaf_common.arrays import Floats, Integers
from fedleaf_common.classes.names import class_key, normalise
from fedleaf_common.config.experiment import Experiment, Partition
from fedleaf_common.errors import FedleafError
from fedleaf_common.seeds import derive_seed

_Group = list[Photo]


def of_crops(sites: Sequence[Dataset], crops: Sequence[str]) -> list[Dataset]:
    """Keep only these crops. A site that names no crop is taken to be named after it, and the other way round."""
    wanted = {normalise(crop): crop for crop in crops}
    sites = [_with_crop(site) for site in sites]
    kept = list[Dataset]()
    found = {normalise(leaf_class.crop): leaf_class.crop for site in sites for leaf_class in site.classes}
    if missing := [crop for key, crop in wanted.items() if key not in found]:
        raise FedleafError(f"--crops names {missing[0]}, but the folders hold only: {', '.join(found.values())}.")
    for site in sites:
        labels = [label for label, leaf_class in enumerate(site.classes) if normalise(leaf_class.crop) in wanted]
        photos = tuple(replace(p, label=labels.index(p.label)) for p in site.photos if p.label in labels)
        if len({photo.label for photo in photos if photo.side == "train"}) < 2:
            raise FedleafError(f"{site.root} has under two classes of those crops. Add its crop, or leave it out.")
        crop, *more = {wanted[normalise(site.classes[label].crop)] for label in labels}
        free = crop.isalnum() and crop.casefold() not in (other.name.casefold() for other in (*sites, *kept))
        name = crop if free and not more and len(labels) < len(site.classes) else site.name
        kept.append(replace(site, name=name, classes=tuple(site.classes[label] for label in labels), photos=photos))
    return kept


def drawn(site: Dataset, experiment: Experiment) -> Dataset:
    """As many photos of each class as are asked for, in a seeded order. The next ones make up a missing test side."""
    train = experiment.train_per_class and experiment.train_per_class * experiment.labs_per_site
    test = experiment.test_per_class
    photos = list[Photo]()
    if not (train or test) and experiment.partition == "even":
        return site
    draws_test = 0 if "test" in site.given else test or 0
    for groups in _by_class(_shuffled(site.on("test"), experiment.partition_seed)):
        photos += _take(groups, test)
    for groups in _by_class(_shuffled([p for p in site.photos if p.side != "test"], experiment.partition_seed)):
        label = site.classes[groups[0][0].label].label
        total = sum(map(len, groups))
        first = _take(groups, train or 0)
        tested = _take(groups, draws_test)
        rest = _take(groups, 0 if train else None)
        if draws_test and not (tested and (first or rest)):
            raise FedleafError(
                f"{label} in {site.root} has only {total} photos, which leaves none to train on or none to test. "
                "Lower --train-per-class, --test-per-class or --labs-per-site."
            )
        photos += [*first, *rest, *(replace(photo, side="test") for photo in tested)]
    return replace(site, photos=tuple(photos), given=site.given | {"test"} if draws_test else site.given)


def deal(site: Dataset, experiment: Experiment) -> list[Dataset]:
    """The labs of a site whose photos are drawn and split. They all keep its test photos."""
    labs = experiment.labs_per_site
    photos = [photo for photo in site.photos if photo.side != "test"]
    if labs == 1:
        return [replace(site, photos=_by_content(site.photos))]
    if experiment.partition == "even" and not experiment.train_per_class:
        held = [(*own, *site.on("test")) for own in _in_turn(photos, labs)]
    else:
        held = [_by_content([*own, *site.on("test")]) for own in _by_shares(site.name, photos, experiment)]
    if any(len({photo.label for photo in own if photo.side == "train"}) < 2 for own in held):
        raise FedleafError(f"{site.name} has too few photos for {labs} labs. Lower --labs-per-site.")
    hands = (replace(site, name=f"{site.name}-{number}", photos=own) for number, own in enumerate(held, 1))
    return [split.fill_empty(split.keep_trainable(hand, {"validation"} - hand.given), "validation") for hand in hands]


def shares(kind: Partition, skew: float, classes: int, labs: int, rng: np.random.Generator) -> Floats:
    """The share of each class that goes to each lab, shaped (classes, labs)."""
    weights = np.ones((classes, labs))
    if kind == "dirichlet":
        weights = rng.dirichlet([skew] * labs, classes)
    elif kind == "quantity":
        weights *= rng.dirichlet([skew] * labs)
    elif kind == "lacking":
        lacked = max(1, round(skew * classes))
        order = rng.permutation(classes)
        for lab in range(labs):
            weights[order[(lab * lacked + np.arange(lacked)) % classes], lab] = 0
        if classes - lacked < 2 or not weights.any(1).all():
            raise FedleafError(
                f"{labs} labs cannot each lack {lacked} of {classes} classes: every lab needs two classes, and every "
                "class a lab. Lower --skew."
            )
    return np.asarray(weights / weights.sum(1, keepdims=True))


def _in_turn(photos: Sequence[Photo], labs: int) -> list[list[Photo]]:
    turns: dict[str, int] = {}
    held: list[list[Photo]] = [[] for _ in range(labs)]
    for photo in sorted(photos, key=lambda p: (p.side, p.label, p.digest)):
        held[turns.setdefault(photo.group, len(turns)) % labs].append(photo)
    return held


def _by_shares(site: str, photos: Sequence[Photo], experiment: Experiment) -> list[list[Photo]]:
    labs = experiment.labs_per_site
    by_class = _by_class(photos)
    rng = np.random.default_rng(derive_seed(experiment.partition_seed, site))
    table = shares(experiment.partition, experiment.strength, len(by_class), labs, rng)
    hands: list[list[_Group]] = [[] for _ in range(labs)]
    for groups, row in zip(by_class, table, strict=True):
        for group, owner in zip(groups, _owners([len(group) for group in groups], row), strict=True):
            hands[owner].append(group)
    labels = [groups[0][0].label for groups in by_class]
    for lab, hand in enumerate(hands):
        _give_two_classes(hand, hands, [labels[row] for row in np.argsort(-table[:, lab], kind="stable")])
    return [[photo for group in hand for photo in group] for hand in hands]


def _owners(sizes: Sequence[int], row: Floats) -> Integers:
    """Lay the groups end to end, and cut that line by the labs' shares."""
    middles = (np.cumsum(sizes) - np.array(sizes) / 2) / sum(sizes)
    return np.asarray(np.searchsorted(np.cumsum(row), middles))


def _give_two_classes(hand: list[_Group], hands: Sequence[list[_Group]], wishes: Sequence[int]) -> None:
    """A strong skew can leave a lab nothing to tell apart. It then gets a group from the lab that has the most."""

    def trained(groups: list[_Group], label: int) -> list[_Group]:
        return [group for group in groups if (group[0].label, group[0].side) == (label, "train")]

    for label in wishes:
        if len({group[0].label for group in hand if group[0].side == "train"}) > 1:
            return
        richest = max(hands, key=lambda other: len(trained(other, label)))
        if not trained(hand, label) and len(spare := trained(richest, label)) > 1:
            richest.remove(spare[-1])
            hand.append(spare[-1])


def _take(groups: list[_Group], count: int | None) -> list[Photo]:
    """Remove whole groups from the front until they hold `count` photos."""
    taken: list[Photo] = []
    while groups and (count is None or len(taken) < count):
        taken += groups.pop(0)
    return taken


def _shuffled(photos: Sequence[Photo], seed: int) -> list[Photo]:
    """Each class by itself, so that its order does not depend on which others there are."""
    by_label = defaultdict(list)
    for photo in sorted(photos, key=lambda photo: (photo.label, photo.path)):
        by_label[photo.label].append(photo)
    for own in by_label.values():
        random.Random(seed).shuffle(own)
    return [photo for own in by_label.values() for photo in own]


def _by_class(photos: Sequence[Photo]) -> list[list[_Group]]:
    """A group goes with the class of its first photo."""
    groups = defaultdict(list)
    by_label = defaultdict(list)
    for photo in photos:
        groups[photo.group].append(photo)
    for group in groups.values():
        by_label[group[0].label].append(group)
    return [by_label[label] for label in sorted(by_label)]


def _by_content(photos: Sequence[Photo]) -> tuple[Photo, ...]:
    return tuple(sorted(photos, key=lambda photo: (photo.digest, photo.label)))


def _with_crop(site: Dataset) -> Dataset:
    classes = (
        replace(c, crop=site.name, key=class_key(site.name, c.name, lab=site.name)) if c.crop == UNSPECIFIED else c
        for c in site.classes
    )
    return replace(site, classes=tuple(classes))
