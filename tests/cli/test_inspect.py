import json
import shutil

import pytest
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from support import cli, fill, noise, put


def findings(fedleaf, *arguments):
    error, out = fedleaf("inspect", *arguments, "--json")
    assert not error
    return json.loads(out)


def test_a_messy_folder(fedleaf, leaves, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    root, sources = tmp_path / "lab" / "Survey (2026)", iter(sorted((leaves / "beans").rglob("*.jpg"))[::5])
    spot, rust = root / "spot <b>&", root / "রোগ é"
    for folder in (spot, rust):
        for number in range(10):
            put(folder / f"{number}.jpg", Image.open(next(sources)))
    put(spot / "plot 7" / "dark.jpg", ImageEnhance.Brightness(Image.open(next(sources))).enhance(0.15))
    put(spot / "soft.jpg", Image.open(next(sources)).filter(ImageFilter.GaussianBlur(4)))
    put(spot / "small.jpg", Image.open(next(sources)).resize((60, 60)))
    put(spot / "mirrored.jpg", ImageOps.mirror(Image.open(spot / "0.jpg")))
    shutil.copy(spot / "1.jpg", rust / "again.jpg")
    (rust / "empty.jpg").touch()
    before = {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}

    found = findings(fedleaf, "lab")
    inside = "Survey (2026)/spot <b>&/"
    assert found["classes"] == {"spot <b>&": 14, "রোগ é": 11}
    assert found["skipped"] == [{"path": "Survey (2026)/রোগ é/empty.jpg", "reason": "it is empty"}]
    assert found["conflicts"] == [[f"{inside}1.jpg", "Survey (2026)/রোগ é/again.jpg"]]
    assert found["duplicates"] == [[f"{inside}0.jpg", f"{inside}mirrored.jpg"], *found["conflicts"]]
    flagged = [found[kind] for kind in ("dark", "blurred", "tiny")]
    assert flagged == [[f"{inside}{name}.jpg"] for name in ("plot 7/dark", "soft", "small")]

    error, out = fedleaf("inspect", "lab")
    page = (tmp_path / "lab-inspection.html").read_text()
    assert not error
    assert "25 usable photos in 2 classes" in out
    assert "spot &lt;b&gt;&amp;" in page
    assert "spot <b>" not in page
    assert page.count("data:image/jpeg") == 25 + 3 + 6
    assert {path: path.read_bytes() for path in root.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize("telling", [True, False])
def test_the_background_check_reads_the_border_alone(fedleaf, tmp_path, telling):
    for number in range(60):
        label = number % 2
        leaf = Image.blend(noise(number, side=40), Image.new("RGB", (40, 40), ("red", "green")[label]), 0.6)
        shade = 100 + 60 * label if telling else 100 + number // 2
        put(tmp_path / "ab"[label] / f"{number}.png", ImageOps.expand(leaf, 12, (shade, shade, shade)))
    assert findings(fedleaf, tmp_path)["background"]["far_above_chance"] is telling


def test_near_misses_with_the_agreed_list(fedleaf, tmp_path):
    lab = fill(tmp_path / "lab", {"Cescospora Leaf Spot": 1, "golden_mosaic": 1, "wilt": 1})
    (tmp_path / "agreed.csv").write_text("crop,class\njute,Cercospora leaf spot\njute,Golden Mosaic\n")
    misspelt, unlisted = findings(fedleaf, lab, "--classes", tmp_path / "agreed.csv", "--crop", "Jute")["names"]
    assert '"Cescospora Leaf Spot" = "Cercospora leaf spot"' in misspelt
    assert unlisted.endswith(": wilt.")
    assert 'put crop = "jute"' in findings(fedleaf, lab, "--classes", tmp_path / "agreed.csv")["names"][0]


def test_the_page_is_never_written_among_photos_or_over_another_file(fedleaf, tmp_path, monkeypatch):
    lab = fill(tmp_path / "lab", {"a": 1})
    monkeypatch.chdir(lab)
    error, out = fedleaf("inspect", ".")
    assert "only one class" in error
    assert "Contact sheets" in out
    assert [path.name for path in lab.iterdir()] == ["a"]
    (tmp_path / "mine.html").write_text("mine")
    assert "already exists" in fedleaf("inspect", ".", "--out", tmp_path / "mine.html")[0]
    assert "inside the photo folder" in fedleaf("inspect", ".", "--out", "page.html")[0]


def test_control_characters_in_names_reach_neither_the_terminal_nor_the_page(tmp_path):
    odd = "\x1b[2J\x9b\u202e"
    lab = fill(tmp_path / f"lab{odd}", {f"rust{odd}": 2, "healthy": 2})
    (lab / "healthy" / f"broken{odd}.jpg").write_text("no picture")
    page = tmp_path / "page.html"
    printed, refused = cli("inspect", lab, "--out", page), cli("inspect", lab / "missing")
    shown = [printed.stdout, refused.stderr, page.read_text("utf-8")]
    for text in shown:
        assert "\\u202e" in text
        assert not {*text} & {*"\x1b\x9b\u202e"}
