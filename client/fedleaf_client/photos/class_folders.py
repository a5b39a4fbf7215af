"""Photos whose classes are the folders that they lie in."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import NoReturn

from fedleaf_client.photos import folders
from fedleaf_client.photos.filing import Filed, Filing, Side, side_named, without_crop
from fedleaf_common.errors import FedleafError
from fedleaf_common.names import normalise, words

IsClass = Callable[[str], bool]

_UNLABELLED = ("0", "extra", "unlabel", "unknown", "images", "predict", "sample")
_DERIVED = {"aug", "augmented", "augmentation", "processed", "preprocessed", "resized", "segmented", "grayscale"}
_VERSIONS = _DERIVED | {"raw", "original", "originals"}
_ALIKE = 0.5


def from_folders(folder: Path, is_class: IsClass) -> Filing:
    """`folder` holds class folders, or sides with those inside, or a folder of sides for each crop."""
    filing, inner = Filing(), folders.subfolders(folder)
    holders = [sub for sub in inner if folders.has_photos(sub)]
    if _sides_in(folder):
        _add_sides(filing, folder, None, is_class)
    elif any(_sides_in(unwrapped(sub, is_class)[-1]) or _has_lab_file(sub) for sub in holders):
        _add_nested(filing, folder, holders, is_class)
    else:
        _require_one_set(folder, holders, is_class)
        _add_classes(filing, folder, "train", None)
    derived = (photo for photo in filing.photos if _DERIVED & {*words(photo.path.parent.name)})
    if copy := next((photo for photo in derived if folder in photo.path.parent.parents), None):
        filing.notes.append(
            f"{folders.shown(copy.path.parent, folder)} seems to hold altered copies. Cropped ones are not recognised, "
            "and flatter the test figure: give the originals alone if you have them."
        )
    return filing


def unwrapped(folder: Path, is_class: IsClass) -> list[Path]:
    """`folder`, and each one below that only wraps the next."""
    chain = [folder]
    while inner := _wrapped_by(chain[-1], is_class):
        if inner.resolve() in [outer.resolve() for outer in chain]:
            break
        folders.require_shallow(folder, len(chain))
        chain.append(inner)
    return chain


def is_healthy(name: str) -> bool:
    return "healthy" in words(name)


def _wrapped_by(folder: Path, is_class: IsClass) -> Path | None:
    """The only folder with photos, if most of those lie in folders of its own."""
    holders = [sub for sub in folders.subfolders(folder) if folders.has_photos(sub)]
    if len(holders) != 1 or side_named(holders[0].name) or is_class(holders[0].name):
        return None
    loose = sum(1 for _ in folders.loose_photos(holders[0]))
    return holders[0] if any(itertools.islice(folders.photos_in(holders[0]), 2 * loose, None)) else None


def _sides_in(folder: Path) -> list[Path]:
    """Without look-alikes that hold nothing, such as train_labels beside train_images."""
    named = [sub for sub in folders.subfolders(folder) if side_named(sub.name)]
    return [sub for sub in named if len(words(sub.name)) == 1 or folders.has_photos(sub)]


def _add_sides(filing: Filing, folder: Path, crop: str | None, is_class: IsClass) -> None:
    splits = _sides_in(folder)
    sides = {side: sub for sub in splits if (side := side_named(sub.name))}
    others = [sub for sub in folders.subfolders(folder) if sub not in splits and folders.has_photos(sub)]
    spare = [sub for sub in others if normalise(sub.name).startswith(_UNLABELLED[1:])]
    if others != spare or len(sides) < len(splits):
        raise FedleafError(
            f"{folder} is ambiguous: it holds {', '.join(sub.name for sub in splits + others)}. "
            "Keep either class folders, or one each of train, val and test with the class folders inside."
        )
    trained: set[str] = set()
    for side, sub in sorted(sides.items(), key=lambda item: item[0] != "train"):
        inner = _undoubled(sub, lambda name: normalise(name) in trained or is_class(name))
        names = [normalise(path.name) for path in folders.subfolders(inner)]
        unnamed = all(name not in trained and name.startswith(_UNLABELLED) for name in names) and len(names) < 2
        if side != "train" and unnamed and not any(map(is_class, names)) and folders.has_photos(inner):
            spare.append(sub)
            continue
        if side == "train":
            _require_one_set(inner, [path for path in folders.subfolders(inner) if folders.has_photos(path)], is_class)
        _add_classes(filing, inner, side, crop)
        trained.update(names)
    for sub in spare:
        count = sum(1 for _ in folders.photos_in(sub))
        filing.notes.append(f"The photos in {folders.shown(sub, folder)} have no class and are not used ({count}).")


def _undoubled(side: Path, is_class: IsClass) -> Path:
    """Unzipping train.zip into train gives train/train."""
    chain = [side]
    while len(inner := folders.subfolders(chain[-1])) == 1 and side_named(inner[0].name):
        if chain[-1].resolve() not in inner[0].resolve().parents:
            break
        folders.require_shallow(side, len(chain))
        chain.append(inner[0])
    return unwrapped(chain[-1], is_class)[-1]


def _add_classes(filing: Filing, folder: Path, side: Side, crop: str | None) -> None:
    classes = folders.subfolders(folder)
    siblings = {path.resolve() for path in classes}
    for path in classes:
        spelling = filing.add_class(path.name, crop)
        filing.photos += [Filed(photo, spelling, side) for photo in folders.photos_in(path, siblings)]
    if loose := sum(1 for _ in folders.loose_photos(folder)):
        name = folders.printable(folder.resolve().name)
        filing.notes.append(f"Photos that lie directly in {name} have no class and are not used ({loose}).")
    filing.given.add(side)


def _add_nested(filing: Filing, folder: Path, holders: Sequence[Path], is_class: IsClass) -> None:
    """Folders that each have their own sides: classes, crops, labs, or versions of one set."""
    inner = {sub: unwrapped(sub, is_class)[-1] for sub in holders}
    if labs := [sub for sub in holders if _has_lab_file(sub)]:
        _refuse_labs(folder, labs)
    if not all(map(_sides_in, inner.values())) or any(_VERSIONS & {*words(sub.name)} for sub in holders):
        _refuse_versions(folder, holders, is_class)
    if not any(folders.subfolders(side) for sub in inner.values() for side in _sides_in(sub)):
        for holder, sub in inner.items():
            for path, side in ((path, side) for path in _sides_in(sub) if (side := side_named(path.name))):
                spelling = filing.add_class(holder.name)
                filing.photos += [Filed(photo, spelling, side) for photo in folders.photos_in(path)]
                filing.given.add(side)
        return
    classes = {holder.name: _class_names(sub, is_class) for holder, sub in inner.items()}
    if not _are_crops(classes):
        _refuse_labs(folder, holders)
    for holder, sub in inner.items():
        _add_sides(filing, sub, holder.name, is_class)


def _class_names(folder: Path, is_class: IsClass) -> set[str]:
    return {path.name for side in _sides_in(folder) for path in folders.subfolders(_undoubled(side, is_class))}


def _are_crops(classes: Mapping[str, set[str]]) -> bool:
    """A crop's classes are named after it, or mostly differ from the other crops'. Labs' are much alike."""
    if fmean(any(without_crop(name, crop) for name in names) for crop, names in classes.items()) > _ALIKE:
        return True
    sets = [{normalise(name) for name in names} for names in classes.values()]
    return fmean([len(a & b) / max(len(a | b), 1) for a, b in itertools.combinations(sets, 2)] or [0]) < _ALIKE


def _require_one_set(folder: Path, holders: Sequence[Path], is_class: IsClass) -> None:
    """Refuse to take for classes folders that hold class folders themselves."""
    below = {sub: [path.name for path in folders.subfolders(unwrapped(sub, is_class)[-1])] for sub in holders}
    sets = [sub for sub, names in below.items() if len(names) > 1 and not any(folders.loose_photos(sub))]
    if any(is_class(sub.name) or is_healthy(sub.name) for sub in holders) or not sets:
        return
    if any(_VERSIONS & {*words(sub.name)} for sub in holders):
        _refuse_versions(folder, holders, is_class)
    if labs := [sub for sub in sets if any(map(is_healthy, below[sub]))]:
        _refuse_labs(folder, labs)


def _refuse_versions(folder: Path, holders: Sequence[Path], is_class: IsClass) -> NoReturn:
    def described(sub: Path) -> str:
        split = ", already split" if _sides_in(unwrapped(sub, is_class)[-1]) else ""
        return f"{sub} ({sum(1 for _ in folders.photos_in(sub))} photos{split})"

    choices = " or ".join(map(described, holders))
    raise FedleafError(
        f"{folder} is ambiguous: it holds several sets of photos. Give one of them: {choices}. "
        "Prefer raw photos: fedleaf augments by itself, and ready-made copies flatter the test figure."
    )


def _refuse_labs(folder: Path, labs: Sequence[Path]) -> NoReturn:
    raise FedleafError(
        f"{labs[0]} looks like a lab's folder, not a class of {folder}. Give each lab's own folder, as in "
        f"{' '.join(map(str, labs[:2]))}. For one lab with several crops, name its class folders Crop___class."
    )


def _has_lab_file(folder: Path) -> bool:
    return any(path.name.casefold() == "lab.toml" for path in folders.files_in(folder))
