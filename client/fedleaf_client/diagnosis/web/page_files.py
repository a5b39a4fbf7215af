"""The files of the page for one model, which are the same whether a server or the browser runs that model."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from PIL import Image, ImageChops, ImageDraw

from fedleaf_client.diagnosis import wording
from fedleaf_client.diagnosis.model import Model
from fedleaf_client.diagnosis.web.local_words import ENGLISH, LocalWords
from fedleaf_client.diagnosis.web.shown_classes import shown_classes
from fedleaf_client.imaging.encoding import png

MAX_BYTES = 40_000_000
"""The largest photo that the page takes."""
SETTINGS = "fedleaf-app.json"

_SOURCES = Path(__file__).with_name("page")
_GREEN = "#14432a"
_ICON_SIDES = (192, 512)


def page_files(model: Model, words: LocalWords, on_device: Mapping[str, object] | None = None) -> dict[str, bytes]:
    """Each file by its path. `on_device` tells the browser what to load, if it is to run the model itself."""
    sources = (path for path in sorted(_SOURCES.rglob("*")) if path.suffix in (".html", ".css", ".js"))
    texts = {path.relative_to(_SOURCES).as_posix(): path.read_text(encoding="utf-8") for path in sources}
    classes = shown_classes(model.metadata, words)
    phrases = ENGLISH | words.interface
    crops = ", ".join(dict.fromkeys(shown.crop_name for shown in classes if shown.crop_name))
    description = {
        "id": model_id(model),
        "classes": [dataclasses.asdict(shown) for shown in classes],
        "warnings": wording.warning_keys(model.metadata),
    }
    settings = {
        "model": description | model.metadata.model_dump(mode="json", include={"size", "sure_from", "tested"}),
        "crops": crops,
        "language": words.language,
        "right_to_left": words.right_to_left,
        "phrases": phrases,
        "max_bytes": MAX_BYTES,
        "on_device": on_device,
    }
    texts[SETTINGS] = json.dumps(settings, indent=1)
    texts["manifest.json"] = json.dumps(_manifest(phrases["title"], crops, words.language), indent=1)
    icon = _icon()
    icons = {f"icon-{side}.png": png(icon.resize((side, side), Image.Resampling.BOX)) for side in _ICON_SIDES}
    return {path: text.encode() for path, text in texts.items()} | icons


def model_id(model: Model) -> str:
    """The start of the model file's SHA-256, by which a record says which model gave its answer."""
    with model.path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:12]


def _manifest(title: str, crops: str, language: str) -> dict[str, object]:
    return {
        "name": f"{title}: {crops}" if crops else title,
        "short_name": crops or title,
        "lang": language,
        "start_url": ".",
        "scope": ".",
        "display": "standalone",
        "theme_color": _GREEN,
        "background_color": "#ffffff",
        "icons": [
            {"src": f"icon-{side}.png", "sizes": f"{side}x{side}", "type": "image/png", "purpose": "any maskable"}
            for side in _ICON_SIDES
        ],
    }


def _icon() -> Image.Image:
    """A white leaf, which is where two discs overlap, small enough to survive a round mask."""
    discs = []
    for corner in (-216, 280):
        discs.append(disc := Image.new("L", (1024, 1024)))
        ImageDraw.Draw(disc).ellipse((corner, corner, corner + 960, corner + 960), 255)
    icon = Image.new("RGB", (1024, 1024), _GREEN)
    icon.paste("white", ImageChops.darker(*discs))
    ImageDraw.Draw(icon).line((270, 754, 620, 404), _GREEN, 22)
    return icon
