"""Which photos train, which validate and which test.

A photo's side follows from its own content, so adding photos moves none of the others, each class divides in about
the same shares, and copies of one file land on one side in every lab.
"""

from collections.abc import Sequence, Set
from dataclasses import replace

from fedleaf_client.photos.collection import Collection, Photo
from fedleaf_client.photos.folders import Side
from fedleaf_common.errors import FedleafError

VALIDATION_SHARE = 0.15
TEST_SHARE = 0.2
AMPLE_VALIDATION = 300
"""A lab with this many validation photos has about 1,300 others, and can afford never to train on them."""


def split(collection: Collection) -> Collection:
    """Draw from the training photos each side that the user did not give."""
    photos = (replace(p, side=_draw(p, collection.given)) if p.side == "train" else p for p in collection.photos)
    return _keep_trainable(replace(collection, photos=tuple(photos)), {"validation", "test"} - collection.given)


def fold(collection: Collection, index: int, folds: int) -> Collection:
    """Test on one of several even shares of each class. Any sides that the user gave are pooled first."""
    ranks: dict[str, int] = {}
    for photo in sorted(collection.photos, key=lambda photo: (photo.label, photo.digest[::-1])):
        ranks.setdefault(photo.digest, len(ranks))
    photos = tuple(replace(p, side="test" if ranks[p.digest] % folds == index else "train") for p in collection.photos)
    return _keep_trainable(split(replace(collection, photos=photos, given=frozenset({"train", "test"}))), {"test"})


def spends_validation(collection: Collection) -> bool:
    """Whether the finishing rounds train on the validation photos. A user's own val/ is never trained on."""
    drawn = "validation" not in collection.given and not collection.keeps_validation
    return drawn and 0 < len(collection.on("validation")) < AMPLE_VALIDATION


def separate(labs: Sequence[Collection], trained_before: Set[str]) -> tuple[list[Collection], set[str]]:
    """Let no lab validate or test on a file that any of them trains on, now or in an earlier run.

    Also returns the digests of all photos that the backbones will have seen.
    """
    known = {photo.digest for lab in labs for photo in lab.on("train")} | set(trained_before)
    labs = [retire(lab, known) for lab in labs]
    trained = known | _spent(labs)
    labs = [keep_out(lab, "test", trained, "also trained on") for lab in labs]
    used = trained | {photo.digest for lab in labs for photo in lab.on("test")}
    labs = [
        lab if spends_validation(lab) else keep_out(lab, "validation", used, "also trained or tested on")
        for lab in labs
    ]
    return labs, trained | _spent(labs)


def retire(collection: Collection, trained: Set[str]) -> Collection:
    """Where we drew a side, give back to training the photos that the backbones have trained on already."""
    seen = {p for p in collection.photos if p.side not in collection.given and p.digest in trained}
    photos = tuple(replace(photo, side="train") if photo in seen else photo for photo in collection.photos)
    note = f"Photos that the backbones already know are trained on, not scored ({len(seen)})."
    return replace(collection, photos=photos, notes=(*collection.notes, note)) if seen else collection


def keep_out(collection: Collection, side: Side, digests: Set[str], because: str) -> Collection:
    """Drop from one side the photos that would flatter the model there, and say why."""
    photos = tuple(photo for photo in collection.photos if photo.side != side or photo.digest not in digests)
    dropped = len(collection.photos) - len(photos)
    note = f"{side.capitalize()} photos that are {because}, here or in another lab, are not scored ({dropped})."
    return replace(collection, photos=photos, notes=(*collection.notes, note)) if dropped else collection


def deal(collection: Collection, labs: int) -> list[Collection]:
    """Deal a site's photos evenly to several labs, class by class. They all keep the site's test photos."""
    if labs == 1:
        return [collection]
    dealt = sorted((p for p in collection.photos if p.side != "test"), key=lambda p: (p.side, p.label, p.digest))
    hands = [
        replace(collection, name=f"{collection.name}-{i + 1}", photos=(*dealt[i::labs], *collection.on("test")))
        for i in range(labs)
    ]
    if any(len({photo.label for photo in hand.on("train")}) < 2 for hand in hands):
        raise FedleafError(f"{collection.name} has too few photos for {labs} labs. Lower --labs-per-site.")
    return [_keep_trainable(hand, {"validation"} - hand.given) for hand in hands]


def _spent(labs: Sequence[Collection]) -> set[str]:
    return {photo.digest for lab in labs if spends_validation(lab) for photo in lab.on("validation")}


def _keep_trainable(collection: Collection, drawn: Set[str]) -> Collection:
    """The one exception to stability: a class with no training photo gets one back from the sides that we drew."""
    trainable, photos = {photo.label for photo in collection.on("train")}, []
    for photo in collection.photos:
        if photo.side in drawn and photo.label not in trainable:
            trainable.add(photo.label)
            photo = replace(photo, side="train")
        photos.append(photo)
    return replace(collection, photos=tuple(photos))


def _draw(photo: Photo, given: Set[Side]) -> Side:
    position = int(photo.digest[:8], 16) / 16**8
    if position < VALIDATION_SHARE and "validation" not in given:
        return "validation"
    return "test" if position >= 1 - TEST_SHARE and "test" not in given else "train"
