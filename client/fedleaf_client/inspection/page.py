"""An inspection as one offline page, with contact sheets."""

from collections import defaultdict
from pathlib import Path

from fedleaf_client.data.dataset import lab_name
from fedleaf_client.data.labels import folders
from fedleaf_client.data.scanning import cache_folder
from fedleaf_client.imaging.encoding import inline
from fedleaf_client.inspection import wording
from fedleaf_client.inspection.findings import Inspection
from fedleaf_common.errors import FedleafError
from fedleaf_common.reports.templates import fill

_THUMBNAIL = 144
_PER_CLASS = 16
_MARK = b"<title>fedleaf inspection"


def place_for(photos: Path, out: Path | None) -> Path:
    """Never among the photos, and never over anything but an earlier inspection."""
    path = out or Path(f"{lab_name(photos)}-inspection.html")
    if path.resolve().is_relative_to(photos.resolve()):
        if out:
            raise FedleafError(f"{out} lies inside the photo folder {photos}. Give an --out outside it.")
        path = cache_folder() / path
    if path.exists() and not (path.is_file() and _MARK in path.read_bytes()[:1024]):
        raise FedleafError(f"{path} already exists, and is no inspection. Give another --out, ending in .html.")
    return path


def render(inspection: Inspection) -> str:
    lab = inspection.dataset
    photos = {folders.shown(photo.path, lab.root): photo for photo in lab.photos}
    samples: dict[str, list[str]] = defaultdict(list)
    labels = defaultdict(list)
    for photo in lab.photos:
        path, label = folders.shown(photo.path, lab.root), lab.classes[photo.label].label
        labels[path].append(label)
        samples[label] += [path][: len(samples[label]) < _PER_CLASS]

    return fill(
        "inspection.html.jinja",
        found=inspection.findings,
        words=wording,
        thumbnail=lambda path: inline(photos[path].open(_THUMBNAIL), _THUMBNAIL),
        samples=samples,
        labels=labels,
    )
