"""A words file for one model, to be filled in."""

from pathlib import Path

from fedleaf_client.data.labels.file_index import toml
from fedleaf_client.diagnosis.metadata import Metadata
from fedleaf_client.diagnosis.web.local_words import ENGLISH, LocalWords
from fedleaf_client.diagnosis.web.shown_classes import shown_classes
from fedleaf_common.errors import FedleafError
from fedleaf_common.storage import files

_START = """\
# Change the text on the right of each = sign, and give this file to fedleaf app or fedleaf serve as --words.
# Any line may be left out. Keep each {field} as it is. Save the file as UTF-8.
language = "en"
right_to_left = false"""


def write_template(metadata: Metadata, out: Path) -> None:
    """Write every name and text of the page as it is without a words file."""
    if out.exists():
        raise FedleafError(f"{out} already exists. Give another --out.")
    classes = shown_classes(metadata, LocalWords())
    tables = {
        "crops": {toml(shown.crop): shown.crop_name for shown in classes if shown.crop},
        "names": {toml(shown.label): shown.name for shown in classes},
        "advice": {toml(shown.label): "" for shown in classes},
        "interface": ENGLISH,
    }
    lines = [_START, f"healthy = {toml([shown.label for shown in classes if shown.healthy])}", ""]
    for title, table in tables.items():
        lines += [f"[{title}]", *(f"{key} = {toml(text)}" for key, text in table.items()), ""]
    files.write_atomically(out, "\n".join(lines).encode())
