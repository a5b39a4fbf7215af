"""Which photos train, which validate and which test.

A photo's side follows from its group, and so from its own content unless it has copies or a plot. Adding other photos
thus moves none, each class divides in about the same shares, and copies land on one side in every lab.
"""

from collections.abc import Sequence, Set
from dataclasses import replace

from fedleaf_client.photos.collection import Collection, Photo
from fedleaf_client.photos.filing import Side

VALIDATION_SHARE = 0.15
TEST_SHARE = 0.2
AMPLE_VALIDATION = 300
"""A lab with this many validation photos has about 1,300 others, and can afford never to train on them."""


def split(collection: Collection) -> Collection:
    """Draw from the training photos each side that the user did not give."""
    photos = (replace(p, side=_draw(p, collection.given)) if p.side == "train" else p for p in collection.photos)
    lab = keep_trainable(replace(collection, photos=tuple(photos)), {"validation", "test"} - collection.given)
    return _lend_plot(_lend_plot(lab, "test"), "validation")


def fold(collection: Collection, index: int, folds: int) -> Collection:
    """Test on one of several even shares of each class. Any sides that the user gave are pooled first."""
    ranks: dict[str, int] = {}
    for photo in sorted(collection.photos, key=lambda photo: (photo.label, photo.group[::-1])):
        ranks.setdefault(photo.group, len(ranks))
    photos = tuple(replace(p, side="test" if ranks[p.group] % folds == index else "train") for p in collection.photos)
    return keep_trainable(split(replace(collection, photos=photos, given=frozenset({"train", "test"}))), {"test"})


def spends_validation(collection: Collection) -> bool:
    """Whether the finishing rounds train on the validation photos. A user's own val/ is never trained on."""
    if collection.spends is not None:
        return collection.spends
    return "validation" not in collection.given and 0 < len(collection.on("validation")) < AMPLE_VALIDATION


def separate(labs: Sequence[Collection], trained_before: Set[str]) -> tuple[list[Collection], set[str]]:
    """Let no lab validate or test on a group that any of them trains on, now or in an earlier run.

    `trained_before` holds digests. Also returns those of all photos that the backbones will have seen.
    """
    known = {p.group for lab in labs for p in lab.photos if p.side == "train" or p.digest in trained_before}
    labs = [_retire(lab, known) for lab in labs]
    trained = known | {photo.group for photo in _spent(labs)}
    labs = [_keep_out(lab, "test", trained, "trained on") for lab in labs]
    used = trained | {photo.group for lab in labs for photo in lab.on("test")}
    labs = [
        lab if spends_validation(lab) else _keep_out(lab, "validation", used, "trained or tested on") for lab in labs
    ]
    seen = [*(photo for lab in labs for photo in lab.on("train")), *_spent(labs)]
    return labs, {*trained_before, *(photo.digest for photo in seen)}


def _retire(collection: Collection, trained: Set[str]) -> Collection:
    """Where we drew a side, give back to training the groups that the backbones have trained on already."""
    seen = {p for p in collection.photos if p.side not in collection.given and p.group in trained}
    photos = tuple(replace(photo, side="train") if photo in seen else photo for photo in collection.photos)
    note = f"Photos that the backbones already know are trained on, not scored ({len(seen)})."
    return replace(collection, photos=photos).noting(note) if seen else collection


def _keep_out(collection: Collection, side: Side, groups: Set[str], used: str) -> Collection:
    """Drop from one side the photos that would flatter the model there, and say why."""
    photos = tuple(photo for photo in collection.photos if photo.side != side or photo.group not in groups)
    dropped = len(collection.photos) - len(photos)
    alike = "copy, or a photo of their plot," if any(photo.plot for photo in collection.photos) else "copy"
    note = (
        f"{side.capitalize()} photos of which a {alike} is {used}, here or in another lab, are not scored ({dropped})."
    )
    return replace(collection, photos=photos).noting(note) if dropped else collection


def _spent(labs: Sequence[Collection]) -> list[Photo]:
    return [photo for lab in labs if spends_validation(lab) for photo in lab.on("validation")]


def keep_trainable(collection: Collection, drawn: Set[str]) -> Collection:
    """An exception to stability: a class with no training photo gets a group back from the sides that we drew."""
    trainable, returned = {photo.label for photo in collection.on("train")}, set()
    for photo in collection.photos:
        if photo.side in drawn and photo.label not in trainable:
            returned.add(photo.group)
            trainable |= {other.label for other in collection.photos if other.group == photo.group}
    photos = (replace(p, side="train") if p.side in drawn and p.group in returned else p for p in collection.photos)
    return replace(collection, photos=tuple(photos))


def _lend_plot(collection: Collection, side: Side) -> Collection:
    """The other exception: a few plots may all draw one side. An empty side then gets one that training can spare."""
    training = collection.on("train")
    if side in collection.given or collection.on(side):
        return collection
    for group in sorted({photo.group for photo in training if photo.plot}, reverse=side == "test"):
        if {p.label for p in training if p.group != group} == {p.label for p in training}:
            photos = (replace(p, side=side) if p.side == "train" and p.group == group else p for p in collection.photos)
            return replace(collection, photos=tuple(photos))
    return collection


def _draw(photo: Photo, given: Set[Side]) -> Side:
    position = int(photo.group[:8], 16) / 16**8
    if position < VALIDATION_SHARE and "validation" not in given:
        return "validation"
    return "test" if position >= 1 - TEST_SHARE and "test" not in given else "train"
