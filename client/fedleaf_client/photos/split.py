"""Which photos train, which validate and which test.

A photo's side follows from its own content, so adding photos moves none of the others, each class divides in about
the same shares, and copies of one file land on one side in every lab.
"""

from collections.abc import Set
from dataclasses import replace

from fedleaf_client.photos.collection import Collection, Photo
from fedleaf_client.photos.folders import Side
from fedleaf_common.errors import FedleafError

VALIDATION_SHARE = 0.15
TEST_SHARE = 0.2
AMPLE_VALIDATION = 300
"""A lab with this many validation photos has about 1,300 others, and can afford never to train on them."""


def split(collection: Collection) -> Collection:
    """Draw from the training photos each side that the user did not give.

    The one exception to stability: a class that would be left without a training photo gets one back.
    """
    drawn = {photo: _draw(photo, collection.given) for photo in collection.on("train")}
    for label in {photo.label for photo in drawn} - {photo.label for photo, side in drawn.items() if side == "train"}:
        drawn[min((photo for photo in drawn if photo.label == label), key=lambda photo: photo.digest)] = "train"
    photos = tuple(replace(photo, side=drawn.get(photo, photo.side)) for photo in collection.photos)
    return replace(collection, photos=photos)


def spends_validation(collection: Collection) -> bool:
    """Whether the finishing rounds train on the validation photos. A user's own val/ is never trained on."""
    return "validation" not in collection.given and 0 < len(collection.on("validation")) < AMPLE_VALIDATION


def keep_out(collection: Collection, side: Side, trained: Set[str]) -> Collection:
    """Take photos that the backbones train on out of a side, where they would flatter the model.

    They become training photos if we drew the side, and are dropped if the user made it.
    """
    seen = {photo for photo in collection.on(side) if photo.digest in trained}
    if not seen:
        return collection
    if side in collection.given:
        photos = tuple(photo for photo in collection.photos if photo not in seen)
    else:
        photos = tuple(replace(photo, side="train") if photo in seen else photo for photo in collection.photos)
    note = f"{side.capitalize()} photos that were also trained on, here or elsewhere, are not scored ({len(seen)})."
    return replace(collection, photos=photos, notes=(*collection.notes, note))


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
    return hands


def _draw(photo: Photo, given: Set[Side]) -> Side:
    position = int(photo.digest[:8], 16) / 16**8
    if position < VALIDATION_SHARE and "validation" not in given:
        return "validation"
    return "test" if position >= 1 - TEST_SHARE and "test" not in given else "train"
