"""Headless Chromium, a static site on loopback, and a tiny model that tells photos by their colour."""

import csv
import io
import json
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import onnx
from PIL import Image
from playwright.sync_api import expect

QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
QUIET += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
PHONE = {"width": 360, "height": 640}
BLOTCH = "=purple <b>/$blotch$"
COLOURS = {
    "rust": (200, 40, 40),
    "faint rust": (108, 100, 40),
    "healthy": (40, 200, 40),
    "blotch": (40, 40, 200),
    "unclear": (99, 102, 40),
    "no leaf": (250, 250, 250),
}

expect.set_options(timeout=60_000)


def colour_model(path, labels=("leaf_rust", "healthy", BLOTCH), **metadata):
    """A model whose three classes are red, green and blue, and to which a pale photo is unfamiliar."""
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18]>
        colours (uint8[n, 56, 56, 3] photos) => (float[n, 3] probabilities, float[n] strangeness, float[n, 7, 7] heat)
            <int64[2] sides = {1, 2}, int64[1] last = {-1}, float warmth = {16}, float pale = {180},
             int64[5] shape = {-1, 7, 8, 7, 24}, int64[2] within = {2, 4}> {
            values = Cast<to = 1>(photos)
            means = ReduceMean<keepdims = 0>(values, sides)
            scores = Div(means, warmth)
            probabilities = Softmax(scores)
            lightness = ReduceMean<keepdims = 0>(means, last)
            strangeness = Div(lightness, pale)
            cells = Reshape(values, shape)
            heat = ReduceMean<keepdims = 0>(cells, within)
        }""")
    known = {
        "format": 3,
        "classes": [{"label": label, "folders": [label], "source": "own_photos"} for label in labels],
        "untrained": [],
        "size": 56,
        "sure_from": 0.58,
        "kind": "federated",
        "backbones": ["net"],
        "fusion": {"rule": "soft_vote", "weights": [1.0], "means": [], "deviations": []},
        "generated": False,
        "crops": ["beans"],
        "safeguards": {"temperature": 1, "calibration_photos": 9, "familiar_photos": 60},
    }
    onnx.helper.set_model_props(model, {"fedleaf": json.dumps(known | metadata)})
    onnx.save(model, path)
    return path


def upload(picture, name="image.jpg", **options):
    """A file for a page's input, of a picture or of one of the `COLOURS`."""
    picture = Image.new("RGB", (160, 120), COLOURS[picture]) if isinstance(picture, str) else picture
    picture.save(data := io.BytesIO(), "JPEG", quality=95, **options)
    return {"name": name, "mimeType": "image/jpeg", "buffer": data.getvalue()}


class _Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        if self.server.answers(self.path):
            super().do_GET()

    def log_message(self, *_):
        pass


@contextmanager
def static_site(folder):
    """A server for a folder. It lists its `requests`, and drops the connection unless `answers(path)` is true."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Handler, directory=folder)) as server:
        server.requests = []
        server.answers = lambda path: True
        server.address = f"http://127.0.0.1:{server.server_port}/"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def photograph(page, *pictures, each=False):
    """Add photos to the plant on the screen, or as a plant `each`."""
    expect(page.locator("#plant")).to_be_visible()
    page.set_input_files("#files", [upload(p) if isinstance(p, str) else p for p in pictures])
    if len(pictures) > 1:
        press(page, "No, one plant each" if each else "Yes, all of this plant")


def next_plant(page):
    """Begin another plant."""
    press(page, "Next plant")
    expect(page.locator("#how-to")).to_be_visible()


def press(page, name):
    """Press the one button that has these words."""
    page.get_by_role("button", name=name, exact=True).click()


def go_to(page, screen):
    """Open one of the page's screens."""
    page.click(f"nav [data-screen={screen}]")
    expect(page.locator(f"#{screen}")).to_be_visible()


def exported(page, what):
    """The path of the file that the export of the "table" or the "photos" gives."""
    go_to(page, "export")
    with page.expect_download() as download:
        page.click(f"#export-{what}")
    return download.value.path()


def table(page):
    """The rows of the exported table."""
    return list(csv.DictReader(io.StringIO(exported(page, "table").read_text("utf-8-sig"))))
