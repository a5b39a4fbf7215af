"""The words file, and the names by which the page shows classes."""

import re
from pathlib import Path

import pytest

from browsing import colour_model
from fedleaf_client.diagnosis import web
from fedleaf_client.diagnosis.model import Model
from fedleaf_client.diagnosis.web.local_words import ENGLISH, LocalWords, read_words
from fedleaf_client.diagnosis.web.shown_classes import notes, shown_classes


@pytest.mark.parametrize(
    ("crops", "label", "shown"),
    [
        (["beans"], "angular_leaf_spot", ("Beans", "Angular leaf spot", False)),
        (["unspecified"], "Healthy Leaf", ("", "Healthy Leaf", True)),
        (["Corn", "Pepper_bell"], "Pepper_bell___healthy", ("Pepper bell", "Healthy", True)),
        (["Corn", "Tomato"], "Tomato Late blight", ("Tomato", "Late blight", False)),
        (["jute"], "golden-mosaic", ("Jute", "Golden mosaic", False)),
        (["jute"], "NotHealthy", ("Jute", "Not Healthy", False)),
        (["jute"], "unhealthy", ("Jute", "Unhealthy", False)),
    ],
)
def test_names_without_a_words_file(tmp_path, crops, label, shown):
    metadata = Model(colour_model(tmp_path / "a.onnx", [label, "b", "c"], crops=crops)).metadata
    first = shown_classes(metadata, LocalWords())[0]
    assert (first.crop_name, first.name, first.healthy) == shown
    assert bool(notes(metadata, LocalWords())) != first.healthy


def test_the_written_file_changes_nothing_until_it_is_edited(fedleaf, colours, tmp_path):
    assert not fedleaf("words", colours, "--out", path := tmp_path / "words.toml")[0]
    metadata = Model(colours).metadata
    assert read_words(path).interface == ENGLISH
    assert shown_classes(metadata, read_words(path)) == shown_classes(metadata, LocalWords())
    assert not notes(metadata, read_words(path))
    assert "already exists" in fedleaf("words", colours, "--out", path)[0]


def test_a_class_that_the_model_lacks_is_named(colours, tmp_path):
    (path := tmp_path / "words.toml").write_text('[names]\nleaf_rost = "Kutu"')
    (note,) = notes(Model(colours).metadata, read_words(path))
    assert "Did you mean leaf_rust?" in note


def test_the_manuals_words_file(tmp_path):
    manual = (Path(__file__).parents[2] / "docs" / "app.md").read_text()
    (path := tmp_path / "words.toml").write_text(re.search(r"```toml\n(.*?)```", manual, re.DOTALL)[1])
    metadata = Model(colour_model(tmp_path / "a.onnx", ["bean_rust", "healthy", "c"])).metadata
    assert shown_classes(metadata, read_words(path))[0].name == "Roya"
    assert not notes(metadata, read_words(path))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('language = "Kiswahili"', "Give its code"),
        ('[interface]\ntake_foto = "x"', "Did you mean take_photo?"),
        ('[interface]\nplant = "Mmea {namba}"', "Plant {number}"),
        ('[advise]\nhealthy = "x"', "Did you mean advice?"),
        ('[names]\nleaf_rust = "a"\n"Leaf rust" = "b"', "twice"),
        ("[names]\nleaf_rust = 3", "names.leaf_rust"),
    ],
)
def test_mistakes_are_named(fedleaf, colours, tmp_path, text, message):
    (path := tmp_path / "words.toml").write_text(text)
    assert message in fedleaf("app", colours, "--out", tmp_path / "app", "--words", path)[0]


def test_every_text_that_the_page_names_exists():
    sources = "".join(path.read_text() for path in Path(web.__file__).with_name("page").rglob("*.*"))
    named = set(re.findall(r'(?:say\(|data-say=)"(\w+)"', sources))
    assert len(named) > 50 and named <= ENGLISH.keys()
