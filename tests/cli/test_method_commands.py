import csv

import numpy as np
import pytest
from PIL import Image

from fedleaf_common.config.recipe import load_recipe
from support import CLASSES, cli, make_lab


def test_a_printed_recipe_can_be_saved_and_used(tmp_path):
    assert [line.split()[0] for line in cli("recipes").stdout.splitlines()][-2:] == ["plantifydr", "tuned"]
    (tmp_path / "mine.toml").write_text(cli("recipes", "Jasmine").stdout)
    assert load_recipe(str(tmp_path / "mine.toml")) == load_recipe("jasmine")


@pytest.mark.slow
def test_a_preview_has_a_column_for_each_stage_and_overwrites_only_a_preview(tmp_path):
    lab, out = make_lab(tmp_path / "lab", CLASSES[:2], train=2, test=1), tmp_path / "preview.png"
    Image.new("RGB", (9, 9)).save(out)
    assert "is no preview" in cli("preview", lab, "--out", out).stderr
    out.unlink()
    assert cli("preview", lab, "--recipe", "jasmine", "--out", out, "--count", 3).returncode == 0
    width, height = Image.open(out).size
    assert (round(width / 186), round(height / 202)) == (1 + 5 + 1, 3)


def test_segment_writes_upright_masks_for_photos_of_one_name_and_names_a_broken_file(tmp_path):
    lab, out = make_lab(tmp_path / "lab", CLASSES[:2], train=1, test=0), tmp_path / "masks"
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (900, 600), "green").save(lab / "=turned.jpg", exif=exif)
    (lab / "broken.jpg").write_bytes(b"x")
    out.mkdir()
    (out / "areas.csv").write_text("photo,mask,leaf_found,affected_share\n", encoding="utf-8-sig")  # From 0.2.0.
    result = cli("segment", lab, "--out", out)
    assert (result.returncode, "broken.jpg" in result.stderr) == (1, True)
    rows = {row["mask"]: row for row in csv.DictReader((out / "areas.csv").open(encoding="utf-8-sig"))}
    assert rows.keys() == {"'=turned.png", "generated-01.png", "generated-01-2.png"}
    assert (rows["'=turned.png"]["leaf_found"], rows["'=turned.png"]["affected_share"]) == ("false", "")
    assert rows["'=turned.png"]["doubt"] == "no_leaf"
    mask = Image.open(out / "=turned.png")
    assert (mask.mode, mask.size, set(np.asarray(mask).flat)) == ("P", (600, 900), {1})
    assert len(list((out / "overlays").iterdir())) == 3
    assert "lie in one another" in cli("segment", lab / "=turned.jpg", "--out", lab).stderr
