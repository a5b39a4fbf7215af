"""Which photos train, which validate and which test.

A photo's side follows from its group, and so from its own content unless it has copies or a plot. Adding other photos
thus moves none, each class divides in about the same shares, and copies land on one side in every lab.
"""

from collections import Counter
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType

from fedleaf_client.data.dataset import Dataset, Photo
from fedleaf_client.data.digests import shuffled_order, split_position
from fedleaf_client.data.labels.file_index import Side

VALIDATION_SHARE = 0.15
TEST_SHARE = 0.2
_ENOUGH_VALIDATION = 30
_MOST_BORROWED = 1 / 3


def split(dataset: Dataset, earlier: Mapping[str, Side] = MappingProxyType({})) -> Dataset:
    """Draw from the training photos each side that the user did not give, or left empty for validation.

    `earlier` has the sides that photos held in an earlier run, by digest. A group that was held out there stays so.
    """
    drawn = {"validation", "test"} - dataset.given | (set() if dataset.on("validation") else {"validation"})
    kept = {photo.group: side for photo in dataset.photos if (side := earlier.get(photo.digest)) in drawn}
    photos = (replace(p, side=kept.get(p.group) or _draw(p, drawn)) if p.side == "train" else p for p in dataset.photos)
    lab = keep_trainable(replace(dataset, photos=tuple(photos)), drawn)
    return fill_empty(fill_empty(lab, "test"), "validation")


def fold(dataset: Dataset, index: int, folds: int) -> Dataset:
    """Test on one of several even shares of each class. Any sides that the user gave are pooled first."""
    ranks: dict[str, int] = {}
    for photo in sorted(dataset.photos, key=lambda photo: (photo.label, shuffled_order(photo.group))):
        ranks.setdefault(photo.group, len(ranks))
    photos = tuple(replace(p, side="test" if ranks[p.group] % folds == index else "train") for p in dataset.photos)
    return keep_trainable(split(replace(dataset, photos=photos, given=frozenset({"train", "test"}))), {"test"})


def separate(labs: Sequence[Dataset], trained_before: Set[str]) -> tuple[list[Dataset], set[str]]:
    """Let no lab validate or test on a group that any of them trains on, now or in an earlier run.

    `trained_before` holds digests. Also returns those of all photos that the backbones will have seen.
    """
    wanted = [len(lab.on("validation")) for lab in labs]
    trained = {p.group for lab in labs for p in lab.photos if p.side == "train" or p.digest in trained_before}
    labs = [_keep_out(_retire(lab, trained), "test", trained, "trained on") for lab in labs]
    used = trained | {photo.group for lab in labs for photo in lab.on("test")}
    labs = [_keep_out(lab, "validation", used, "trained or tested on") for lab in labs]
    borrowed = {
        group
        for lab, count in zip(labs, wanted, strict=True)
        for group in _to_borrow(lab, count, _borrowed_before(labs, lab.root))
    }
    labs = [_validate_on(lab, borrowed) for lab in labs]
    return labs, {*trained_before, *(photo.digest for lab in labs for photo in lab.on("train"))}


def _borrowed_before(labs: Sequence[Dataset], root: Path) -> int:
    """How many groups of a folder would be drawn for the test, but validate since an earlier season."""
    drawn = (lab for lab in labs if lab.root == root and not lab.given & {"validation", "test"})
    return len({photo.group for lab in drawn for photo in lab.on("validation") if _draw(photo, {"test"}) == "test"})


def _to_borrow(lab: Dataset, wanted: int, borrowed_before: int) -> list[str]:
    """Test groups to validate on, for a lab that has lost most of its `wanted` validation photos to training.

    Its test photos are then the only ones that the backbones have not seen. The limit holds over all seasons, unless
    the lab would have no validation photo at all.
    """
    held = len(lab.on("validation"))
    if held >= min(wanted / 2, _ENOUGH_VALIDATION):
        return []
    sizes = Counter(photo.group for photo in lab.on("test"))
    allowed = round(_MOST_BORROWED * (len(sizes) + borrowed_before)) - borrowed_before
    at_least = 1 if not held and len(sizes) > 1 else 0
    borrowed = []
    for group in sorted(sizes)[: max(allowed, at_least)]:
        if held < wanted:
            borrowed.append(group)
            held += sizes[group]
    return borrowed


def _validate_on(lab: Dataset, groups: Set[str]) -> Dataset:
    moved = {photo for photo in lab.on("test") if photo.group in groups}
    photos = tuple(replace(photo, side="validation") if photo in moved else photo for photo in lab.photos)
    note = f"Too few validation photos are unseen, so some test photos validate instead of testing ({len(moved)})."
    return replace(lab, photos=photos).noting(note) if moved else lab


def _retire(dataset: Dataset, trained: Set[str]) -> Dataset:
    """Where we drew a side, give back to training the groups that the backbones have trained on already."""
    seen = {p for p in dataset.photos if p.side not in dataset.given and p.group in trained}
    photos = tuple(replace(photo, side="train") if photo in seen else photo for photo in dataset.photos)
    note = f"Photos that the backbones already know are trained on, not scored ({len(seen)})."
    return replace(dataset, photos=photos).noting(note) if seen else dataset


def _keep_out(dataset: Dataset, side: Side, groups: Set[str], used: str) -> Dataset:
    """Drop from one side the photos that would flatter the model there, and say why."""
    photos = tuple(photo for photo in dataset.photos if photo.side != side or photo.group not in groups)
    dropped = len(dataset.photos) - len(photos)
    alike = "copy, or a photo of their plot," if any(photo.plot for photo in dataset.photos) else "copy"
    note = (
        f"{side.capitalize()} photos of which a {alike} is {used}, here or in another lab, are not scored ({dropped})."
    )
    return replace(dataset, photos=photos).noting(note) if dropped else dataset


def keep_trainable(dataset: Dataset, drawn: Set[str]) -> Dataset:
    """An exception to stability: a class with no training photo gets a group back from the sides that we drew."""
    trainable = {photo.label for photo in dataset.on("train")}
    returned = set()
    for photo in dataset.photos:
        if photo.side in drawn and photo.label not in trainable:
            returned.add(photo.group)
            trainable |= {other.label for other in dataset.photos if other.group == photo.group}
    photos = (replace(p, side="train") if p.side in drawn and p.group in returned else p for p in dataset.photos)
    return replace(dataset, photos=tuple(photos))


def fill_empty(dataset: Dataset, side: Side) -> Dataset:
    """The other exception: a drawn side that is empty gets a group that training can spare.

    The test gets only a plot. Validation, without which nothing can be chosen or calibrated, takes any group.
    """
    if side in dataset.given or dataset.on(side):
        return dataset
    training = dataset.on("train")
    sizes = Counter(photo.label for photo in training)
    candidates = sorted({photo.group for photo in training if photo.plot}, reverse=side == "test")
    if side == "validation":
        candidates += [photo.group for photo in sorted(training, key=lambda photo: (-sizes[photo.label], photo.group))]
    for group in dict.fromkeys(candidates):
        if {p.label for p in training if p.group != group} == sizes.keys():
            photos = (replace(p, side=side) if p.side == "train" and p.group == group else p for p in dataset.photos)
            return replace(dataset, photos=tuple(photos))
    return dataset


def _draw(photo: Photo, drawn: Set[str]) -> Side:
    position = split_position(photo.group)
    if position < VALIDATION_SHARE and "validation" in drawn:
        return "validation"
    return "test" if position >= 1 - TEST_SHARE and "test" in drawn else "train"
