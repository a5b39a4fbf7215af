"""All that is written in both Python and JavaScript, on the same vectors."""

import base64
import csv
import io
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms

from fedleaf_client.data.decoding.decode import decode, to_input
from fedleaf_client.diagnosis.answers import Diagnosis
from fedleaf_client.diagnosis.model import Model, Reading
from fedleaf_common.metrics.significance import accuracy_interval
from fedleaf_common.storage import sheets
from fedleaf_simulations.demo.generated_leaves import draw_leaf
from support import SHAPE, SYMPTOMS

pytestmark = pytest.mark.slow

ANSWERS = """async ([plants, sureFrom]) => {
    const { answerOf, combine } = await import("./answers.js");
    return plants.map((photos) => {
        const answers = photos.map((outputs) => outputs && answerOf(...outputs, sureFrom));
        return [...answers.filter(Boolean), combine(answers, sureFrom)];
    });
}"""
INPUT = """async ([content, size]) => {
    const { modelInput } = await import("./worker/input.js");
    const { Photo } = await import("./worker/photo.js");
    const bytes = Uint8Array.from(atob(content), (character) => character.charCodeAt(0));
    return btoa(String.fromCharCode(...(await modelInput(new Photo(bytes.buffer), size))));
}"""


def test_answers_for_photos_and_plants(page, colours):
    model = Model(colours)
    rng = np.random.default_rng(0)
    least = model.metadata.sure_from

    def outputs():
        edge = [least, 1 - least, 0.0]
        return [edge if rng.random() < 0.1 else rng.dirichlet([0.9, 0.4, 0.2]).tolist(), rng.choice([0.2, 0.9, 1, 1.1])]

    plants = [[outputs(), *(outputs() if rng.random() < 0.8 else None for _ in range(n % 4))] for n in range(200)]
    doubts = set()
    for photos, theirs in zip(plants, page.evaluate(ANSWERS, [plants, least]), strict=True):
        readings = [photo and Reading(Image.new("RGB", (8, 8)), np.array(photo[0]), photo[1], None) for photo in photos]
        diagnoses = [model.diagnosis("a", reading) if reading else Diagnosis("a", error="x") for reading in readings]
        ours = [*(diagnosis for diagnosis in diagnoses if diagnosis.label), model.combine("plant", diagnoses)]
        assert [(model.labels[a["best"]], a["doubt"]) for a in theirs] == [(d.label, d.doubt) for d in ours]
        assert theirs[-1]["probabilities"] == pytest.approx(list(ours[-1].probabilities.values()))
        assert theirs[-1]["restsOn"] == ours[-1].plant.rests_on
        doubts.add(ours[-1].doubt)
    assert len(doubts) == 5


def photos():
    """Files of many kinds, each with a name."""
    leaf = draw_leaf(SHAPE, SYMPTOMS["black_spot"], np.random.default_rng(0))
    clear = leaf.convert("RGBA")
    clear.putalpha(Image.linear_gradient("L"))
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"temp").replace(b"gXYZ", b"rXYZ").replace(b"temp", b"gXYZ")
    cases = {
        "smaller than the input": (leaf.resize((50, 31)), "PNG", {}),
        "PNG": (leaf.resize((333, 250)), "PNG", {}),
        "transparent": (clear, "PNG", {}),
        "grey": (leaf.convert("L").resize((120, 90)), "JPEG", {}),
        "a colour profile": (leaf, "JPEG", {"icc_profile": swapped}),
        "odd sides": (leaf.resize((1003, 757)), "JPEG", {"progressive": True}),
        "12 megapixels": (leaf.resize((4032, 3024)), "JPEG", {}),
    }
    for orientation in range(1, 9):
        tags = Image.Exif()
        tags[ExifTags.Base.Orientation] = orientation
        cases[f"orientation {orientation}"] = (leaf.resize((480, 200 + 40 * orientation)), "JPEG", {"exif": tags})
    for name, (picture, kind, options) in cases.items():
        picture.save(file := io.BytesIO(), kind, quality=90, **options)
        yield name, file.getvalue()


@pytest.mark.parametrize(("can_draft", "grey_levels"), [(True, 0.02), (False, 0.4)])
def test_the_models_input(page, can_draft, grey_levels):
    if not can_draft:
        page.evaluate("delete window.ImageDecoder")
    size = 64
    for name, content in photos():
        ours = to_input(decode(Path(), size, content), size).ravel().astype(int)
        theirs = base64.b64decode(page.evaluate(INPUT, [base64.b64encode(content).decode(), size]))
        assert np.abs(np.frombuffer(theirs, np.uint8) - ours).mean() < grey_levels, name


def test_intervals_and_cells(page):
    counts = [(0, 1), (1, 1), (3, 10), (0, 40), (199, 200)]
    theirs = page.evaluate(
        "async (all) => { const m = await import('./plots.js'); return all.map((c) => m.interval(...c)) }", counts
    )
    assert np.allclose(theirs, [accuracy_interval(np.arange(total) < count) for count, total in counts])

    cells = ["=1+1", "+a", "-b", "@c", "\td", "\re", "''=f", "'g", 'h "i", j', "k;=l", "m\nn", "ñ", ""]
    text = page.evaluate("async (cells) => (await import('./export/csv.js')).csvFile([cells]).text()", cells)
    assert next(csv.reader(io.StringIO(text, newline=""))) == list(map(sheets.guarded, cells))
