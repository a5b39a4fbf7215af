"""The figures in docs/app.md: an app's size and speed, and how often it agrees with `predict`.

python -m benchmarks.field_app MODEL PHOTOS [--count N] [--enlarged N]

PHOTOS is a folder of class folders that the model did not train on. It needs Linux, and `chromium` on the path.
"""

import json
import os
import random
import shutil
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import typer
from PIL import ExifTags, Image
from playwright.sync_api import CDPSession, Page, sync_playwright

from fedleaf_client.diagnosis.model import Model
from fedleaf_client.diagnosis.web.local_words import LocalWords
from fedleaf_client.diagnosis.web.static_app import write_app
from fedleaf_common.progress import Progress

_FLAGS = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
_TURNS = {1: None, 6: Image.Transpose.ROTATE_90, 3: Image.Transpose.ROTATE_180, 8: Image.Transpose.ROTATE_270}
_WATCH = """async () => {
    const { livePlants } = await import("./plants.js");
    const { onChange } = await import("./store.js");
    window.longestTask = 0;
    new PerformanceObserver((tasks) => {
        for (const task of tasks.getEntries()) longestTask = Math.max(longestTask, task.duration);
    }).observe({ type: "longtask" });
    const latest = () => livePlants().at(-1).photos[0]?.answer;
    let waiting;
    onChange(() => latest() && waiting?.(latest()));
    window.nextAnswer = () => latest() ?? new Promise((resolve) => (waiting = resolve));
}"""


def main(model_file: Path, photos: Path, count: int = 100, enlarged: int = 40) -> None:
    """Give the app `count` photos as they are, and `enlarged` of them at 12 megapixels, mostly turned."""
    model = Model(model_file)
    chosen = sorted(photos.glob("*/*.jpg"))
    random.Random(0).shuffle(chosen)
    with TemporaryDirectory() as name:
        scratch = Path(name)
        size = write_app(model, scratch / "app", LocalWords(), None, Progress())
        large = [_as_from_a_phone(photo, number, scratch) for number, photo in enumerate(chosen[:enlarged])]
        figures: dict[str, object] = {"model MB": model_file.stat().st_size / 1e6, "download MB": size / 1e6}
        with _opened(scratch, chosen[0]) as (page, devtools):
            for kind, files in {"as they are": chosen[:count], "12 megapixels": large}.items():
                figures[kind] = _compared(model, files, [_timed(page, devtools, file) for file in files])
            figures["longest task ms"] = page.evaluate("longestTask")
    print(json.dumps(figures, indent=1))


def _as_from_a_phone(photo: Path, number: int, scratch: Path) -> Path:
    """Enlarged, with grain so that the file is as slow to decode as a camera's, and stored as a turned camera would."""
    orientation = list(_TURNS)[number % len(_TURNS)]
    picture = Image.open(photo).convert("RGB").resize((4000, 3000), Image.Resampling.BICUBIC)
    grain = np.tile(np.random.default_rng(number).integers(-7, 8, (500, 500, 1), np.int16), (6, 8, 1))
    picture = Image.fromarray((np.asarray(picture) + grain).clip(0, 255).astype(np.uint8))
    if (turn := _TURNS[orientation]) is not None:
        picture = picture.transpose(turn)
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = orientation
    path = scratch / "large" / photo.parent.name / f"{number}.jpg"
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.save(path, quality=92, exif=tags)
    return path


class _QuietHandler(SimpleHTTPRequestHandler):
    """A static site that logs nothing."""

    def log_message(self, format: str, *arguments: Any) -> None:
        """Keep the figures' output clear."""


@contextmanager
def _opened(scratch: Path, first_photo: Path) -> Iterator[tuple[Page, CDPSession]]:
    """The installed app in a browser on one core, with its model loaded and its site gone."""
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    site = ThreadingHTTPServer(("127.0.0.1", 0), partial(_QuietHandler, directory=scratch / "app"))
    threading.Thread(target=site.serve_forever, daemon=True).start()
    with sync_playwright() as playwright:
        context = playwright.chromium.launch_persistent_context(
            scratch / "profile",
            executable_path=shutil.which("chromium"),
            args=_FLAGS,
            viewport={"width": 360, "height": 640},
        )
        assert context.browser
        devtools = context.browser.new_browser_cdp_session()
        page = context.pages[0]
        page.goto(f"http://127.0.0.1:{site.server_port}/")
        page.get_by_text("Ready to work").wait_for(timeout=0)
        site.shutdown()
        site.server_close()
        page.evaluate(_WATCH)
        for _ in range(3):  # The browser compiles the runtime's busiest code again, and better, as it runs.
            _timed(page, devtools, first_photo)
        yield page, devtools
        context.close()


def _timed(page: Page, devtools: CDPSession, photo: Path) -> dict[str, Any]:
    """The app's answer, with the time from choosing the file to the stored answer, by the clock and on the core."""

    def cpu_seconds() -> float:
        return float(sum(process["cpuTime"] for process in devtools.send("SystemInfo.getProcessInfo")["processInfo"]))

    cpu_before = cpu_seconds()
    started = time.monotonic()
    page.set_input_files("#files", photo)
    answer: dict[str, Any] = page.evaluate("nextAnswer()")
    answer |= {"seconds": time.monotonic() - started, "cpu_seconds": cpu_seconds() - cpu_before}
    page.dispatch_event("#next-plant", "click")
    page.locator("#how-to").wait_for()
    return answer


def _compared(model: Model, photos: Sequence[Path], answers: Sequence[dict[str, Any]]) -> dict[str, float]:
    if not photos:
        return {}
    pairs = [(model.predict(photo), answer) for photo, answer in zip(photos, answers, strict=True)]
    truths = [photo.parent.name for photo in photos]
    labels = [model.labels[answer["best"]] for answer in answers]
    figures = {
        "photos": len(photos),
        "agree": sum((ours.label, ours.sure) == (model.labels[a["best"]], not a["doubt"]) for ours, a in pairs),
        "sure in predict": sum(ours.sure for ours, _ in pairs),
        "right in predict": sum(ours.label == truth for (ours, _), truth in zip(pairs, truths, strict=True)),
        "right in the app": sum(label == truth for label, truth in zip(labels, truths, strict=True)),
        "mean gap": fmean(np.abs(np.subtract([*o.probabilities.values()], a["probabilities"])).max() for o, a in pairs),
        "seconds": median(answer["seconds"] for answer in answers),
        "cpu seconds": median(answer["cpu_seconds"] for answer in answers),
    }
    return {name: round(value, 4) for name, value in figures.items()}


if __name__ == "__main__":
    typer.run(main)
