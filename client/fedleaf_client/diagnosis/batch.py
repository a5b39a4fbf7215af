"""`fedleaf predict`: many photos, of which one that cannot be read costs only its own answer."""

from collections.abc import Sequence
from pathlib import Path

from fedleaf_client.data.decoding.decode import UnreadablePhotoError
from fedleaf_client.data.labels import folders
from fedleaf_client.diagnosis.answers import Diagnosis
from fedleaf_client.diagnosis.model import Model
from fedleaf_client.imaging import encoding, out_folder
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress

_HEAT_INDEX = "heat-maps.csv"
_HEAT_COLUMNS = ("photo", "heat_map")


def diagnose(
    model: Model, paths: Sequence[Path], progress: Progress, *, plants: bool, heat: Path | None
) -> tuple[list[Diagnosis], list[FedleafError]]:
    """A diagnosis for each photo. With `plants`, one for each folder, and one for all the files given."""
    found = {path: folders.expand([path]) for path in paths}
    photos = [photo for path in paths for photo in found[path]]
    diagnoses, unread = _each(model, photos, progress, heat, paths)
    if not plants:
        return diagnoses, unread
    by_photo = dict(zip(photos, diagnoses, strict=True))
    loose = [path for path in found if not path.is_dir()]
    groups = {folders.printable(path): own for path, own in found.items() if path.is_dir()}
    groups |= {", ".join(map(folders.printable, loose)): loose} if loose else {}
    return [model.combine(name, [by_photo[photo] for photo in own]) for name, own in groups.items()], unread


def _each(
    model: Model, photos: Sequence[Path], progress: Progress, heat: Path | None, sources: Sequence[Path]
) -> tuple[list[Diagnosis], list[FedleafError]]:
    if heat:
        model.require_heat()
        out_folder.claim(heat / _HEAT_INDEX, _HEAT_COLUMNS, sources)
    diagnoses = []
    drawn = []
    unread: list[FedleafError] = []
    with progress.bar("Diagnosing", len(photos)) as advance:
        for photo, stem in zip(photos, out_folder.distinct_stems(photos), strict=True):
            name = folders.printable(photo)
            try:
                reading = model.read(photo)
            except UnreadablePhotoError as error:
                diagnoses.append(Diagnosis(name, error=error.reason))
                unread.append(error)
            else:
                diagnoses.append(model.diagnosis(name, reading))
                if heat:
                    out_folder.write_picture(heat / f"{stem}.jpg", encoding.jpeg(model.overlay(reading)))
                    drawn.append((name, folders.printable(f"{stem}.jpg")))
            advance()
    if heat:
        out_folder.write_index(heat / _HEAT_INDEX, [_HEAT_COLUMNS, *drawn])
    return diagnoses, unread
