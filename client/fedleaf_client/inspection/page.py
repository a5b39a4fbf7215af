"""An inspection as one offline page, with contact sheets."""

from collections import defaultdict
from pathlib import Path

from fedleaf_client.data.dataset import lab_name
from fedleaf_client.data.labels import folders
from fedleaf_client.data.scanning import cache_folder
from fedleaf_client.imaging.encoding import inline
from fedleaf_client.inspection import wording
from fedleaf_client.inspection.findings import Inspection
from fedleaf_common.reports.templates import fill
from fedleaf_common.storage import output_paths

_THUMBNAIL = 144
_PER_CLASS = 16
_MARK = b"<title>fedleaf inspection"


def place_for(photos: Path, out: Path | None) -> Path:
    """Where to write the page: at `out`, or else in the current folder, or in the cache if that is among the photos."""
    if out:
        output_paths.require_outside(out, [photos])
    path = out or Path(f"{lab_name(photos)}-inspection.html")
    if output_paths.is_inside(path, photos):
        path = cache_folder() / path
    output_paths.require_own_file(path, _MARK, "inspection", "Give another --out, ending in .html.")
    return path


def render(inspection: Inspection) -> str:
    """The page's HTML, with its pictures inside it."""
    dataset = inspection.dataset
    photos = {}
    paths_of_class = defaultdict(list)
    labels = defaultdict(list)
    for photo in dataset.photos:
        path = folders.shown(photo.path, dataset.root)
        label = dataset.classes[photo.label].label
        photos[path] = photo
        labels[path].append(label)
        paths_of_class[label].append(path)

    return fill(
        "inspection.html.jinja",
        found=inspection.findings,
        words=wording,
        thumbnail=lambda path: inline(photos[path].open(_THUMBNAIL), _THUMBNAIL),
        samples={label: paths_of_class[label][:_PER_CLASS] for label in inspection.findings.classes},
        labels=labels,
    )
