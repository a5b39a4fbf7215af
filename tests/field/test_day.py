"""A day in the field, in Chromium, on the page of `fedleaf serve`."""

import re
import zipfile
from collections import Counter

import pytest
from PIL import ExifTags, Image
from playwright.sync_api import expect

from browsing import BLOTCH, PHONE, colour_model, exported, go_to, next_plant, photograph, press, table, upload
from fedleaf_client.data.labels.lab_file import agreed_names
from fedleaf_client.data.labels.layout import read_layout
from fedleaf_client.diagnosis.web.local_words import read_words
from support import noise

pytestmark = pytest.mark.slow


def answer(page):
    return page.locator(".answer h2")


def label(page, name, *unticked):
    """Name the class of the plant on the screen, on all its photos but these."""
    page.locator(".answer button").last.click()
    page.get_by_role("radio", name=name).check()
    for place, tick in enumerate(page.locator("dialog [type=checkbox]").all()):
        tick.set_checked(place not in unticked)
    press(page, "Save")


def test_answers_fit_the_screen_differ_in_look_and_reach_the_table_as_they_were_shown(page):
    broken = {"name": "a.jpg", "mimeType": "image/jpeg", "buffer": b"%PDF"}
    cases = [
        ("rust", "Leaf rust", "Beans · Disease.*Very likely.*over 99%"),
        ("faint rust", "Leaf rust", r"Probably.*6\d%"),
        ("healthy", "Healthy", "Beans · No disease seen"),
        ("blotch", BLOTCH, "Disease"),
        ("unclear", "Not sure", "Add a closer, sharper photo"),
        ("no leaf", "Not sure", "Check the crop"),
        (broken, "Not read", "take the photo again"),
    ]
    looks = []
    for photo, heading, text in cases:
        photograph(page, photo)
        expect(answer(page)).to_have_text(heading)
        expect(card := page.locator(".answer")).to_contain_text(re.compile(text))
        box = card.bounding_box()
        assert 0 < box["y"] < box["y"] + box["height"] < page.locator(".actions").bounding_box()["y"]
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
        looks.append(card.evaluate("card => getComputedStyle(card).backgroundColor"))
        expect(page.locator("figure:has(img.heat) figcaption", has_text="bright part")).to_have_count(
            int(len(looks) <= 5)
        )
        next_plant(page)
    assert len({looks[0], looks[1], looks[2], looks[4]}) == 4
    rows = table(page)
    assert [row["answer"].lstrip("'") for row in rows] == [heading for _, heading, _ in cases]
    assert [row["class"] for row in rows] == ["leaf_rust", "leaf_rust", "healthy", f"'{BLOTCH}", "", "", ""]
    assert not any(name in str(row).casefold() for row in rows[4:] for name in ("rust", "healthy"))


def test_a_plant_keeps_all_through_a_reload_and_deleting_can_be_undone(page):
    page.fill("#plot", "=east; <i>1</i>")
    photograph(page, "rust", "healthy")
    expect(page.locator(".answer")).to_contain_text("different answers")
    page.fill("#note", '-2 rows,\n"wet"')
    press(page, "Remove this photo")
    expect(answer(page)).to_have_text("Leaf rust")
    press(page, "Undo")
    expect(answer(page)).to_have_text("Not sure")
    press(page, "Add my position")
    expect(page.locator("#position")).to_contain_text("Allow it")
    page.context.grant_permissions(["geolocation"])
    page.context.set_geolocation({"latitude": -1.25, "longitude": 36.5, "accuracy": 8})
    press(page, "Add my position")
    expect(page.locator("#position")).to_contain_text("-1.25, 36.5 (within 8 m)")
    press(page, "Delete this plant")
    expect(page.locator("#how-to")).to_be_visible()
    photograph(page, "healthy")
    expect(answer(page)).to_have_text("Healthy")

    page.reload()
    go_to(page, "plots")
    press(page, "Restore")
    first, second = table(page)
    assert (first["plot"], first["note"], first["photos"]) == ("'=east; <i>1</i>", '\'-2 rows,\n"wet"', "2")
    assert (first["latitude"], second["latitude"], second["plot"]) == ("-1.25", "", first["plot"])
    assert first["time"].endswith("+05:30")


def test_the_summary_counts_plants_with_an_answer_by_plot(page):
    page.fill("#plot", "North 1")
    photograph(page, "rust", "rust", "healthy", "unclear", "rust", each=True)
    expect(answer(page)).to_have_text("Leaf rust")
    page.fill("#plot", "north_1")
    label(page, "Healthy")
    next_plant(page)
    page.fill("#plot", "South")
    photograph(page, "healthy")
    expect(answer(page)).to_have_text("Healthy")
    go_to(page, "plots")
    expect(page.locator("#plots h2")).to_have_text(["South", "north_1"])
    north = page.locator("article.plot").last
    expect(north.locator(".figures b")).to_have_text(["5", "4", "1"])
    expect(north.locator(".share").first).to_have_text("Leaf rust50%2 of 4Likely between 15% and 85%")


def test_the_zip_is_a_labs_folder_with_plots_and_only_confirmed_labels(page, tmp_path):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = 6
    tags.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSLatitudeRef] = "S"
    page.fill("#plot", "=../east")
    photograph(page, upload("rust", exif=tags), "rust", "unclear")
    press(page, "That is right")
    expect(page.locator(".answer")).to_contain_text("Confirmed by you")
    photograph(page, "blotch")
    expect(page.locator(".answer")).to_contain_text("different answers")
    next_plant(page)
    page.fill("#plot", "")
    photograph(page, "healthy", "healthy", "no leaf")
    expect(answer(page)).to_have_text("Not sure")
    label(page, BLOTCH, 2)
    expect(answer(page)).to_have_text(BLOTCH)
    next_plant(page)
    photograph(page, "rust", "rust", each=True)
    expect(answer(page)).to_have_text("Leaf rust")
    label(page, "Something else")
    expect(answer(page)).to_have_text("Something else")

    with zipfile.ZipFile(exported(page, "photos")) as archive:
        assert not any(re.search(r'[<>:"\\|?*]|\.\.', name) for name in archive.namelist())
        archive.extractall(tmp_path)
    lab, index = read_layout(tmp_path)
    names = agreed_names(index.classes, lab.lab_file, lab.lab_file_path, lambda name: False)
    filed = Counter((*names[photo.spelling], photo.plot[:6]) for photo in index.photos)
    assert filed == {("beans", "leaf_rust", "=../ea"): 2, ("beans", BLOTCH, "plant "): 2}
    assert len(list(tmp_path.glob("unlabelled/*.jpg"))) == 5
    pictures = [Image.open(path) for path in tmp_path.rglob("*.jpg")]
    assert Counter(picture.size for picture in pictures) == {(160, 120): 8, (120, 160): 1}
    assert not any(picture.getexif() for picture in pictures)


def test_photos_wait_for_a_stopped_server_and_for_a_reload_if_the_model_is_another(page, served, colours, tmp_path):
    photograph(page, "healthy")
    expect(answer(page)).to_have_text("Healthy")
    next_plant(page)
    served.stop()
    photograph(page, "rust")
    expect(page.locator("#notices")).to_contain_text("No connection")
    served.start(colours)
    expect(answer(page)).to_have_text("Leaf rust")
    expect(page.locator("#notices")).to_be_hidden()

    served.stop()
    served.start(colour_model(tmp_path / "new.onnx", ["scab", "fresh", "wilt"]))
    photograph(page, "rust")
    press(page, "Reload")
    expect(answer(page)).to_have_text("Scab")
    expect(page.locator("#details")).to_contain_text("2 of 2")
    assert [row["answer"] for row in table(page)] == ["Healthy", "Scab"]


def test_two_tabs_keep_each_others_changes(page, served):
    photograph(page, "rust")
    expect(answer(page)).to_have_text("Leaf rust")
    other = page.context.new_page()
    other.goto(served.address)
    other.fill("#note", "from the other tab")
    expect(page.locator("#note")).to_have_value("from the other tab")
    press(page, "That is right")
    expect(other.locator(".answer")).to_contain_text("Confirmed by you")
    other.reload()
    assert [(row["note"], row["status"]) for row in table(other)] == [("from the other tab", "confirmed")]


def test_a_full_store_is_reported_while_all_is_saved_and_what_does_not_fit_can_be_exported(profile, served, tmp_path):
    def heavy(megabytes):
        """A file of noise that nothing can read, so that it is kept at its full size."""
        (path := tmp_path / f"{megabytes}.heic").write_bytes(noise(megabytes, side=577).tobytes() * megabytes)
        return path

    page = profile().new_page()
    devtools = page.context.new_cdp_session(page)
    devtools.send("Storage.overrideQuotaForOrigin", {"origin": served.address, "quotaSize": 18_000_000})
    page.goto(served.address)
    notices = page.locator("#notices")
    photograph(page, "rust")
    next_plant(page)
    photograph(page, heavy(3))
    expect(notices).to_contain_text("nearly full")
    page.reload()
    expect(notices).to_contain_text("nearly full")
    assert len(table(page)) == 2

    go_to(page, "plant")
    photograph(page, heavy(17))
    expect(notices).to_contain_text("NOT saved")
    with zipfile.ZipFile(exported(page, "photos")) as archive:
        assert sum(name.startswith("unlabelled/") for name in archive.namelist()) == 3
    go_to(page, "plant")
    press(page, "Delete this plant")
    go_to(page, "plots")
    press(page, "Empty the bin")
    page.locator("dialog .danger").click()
    expect(page.locator(".bin")).to_be_hidden()
    devtools.send("HeapProfiler.collectGarbage")  # The browser frees a deleted picture's room only after that.
    expect(notices).to_be_hidden()
    page.reload()
    assert [row["answer"] for row in table(page)] == ["Leaf rust"]


def test_records_of_a_newer_format_are_left_alone(page):
    expect(page.locator("#how-to")).to_be_visible()
    page.evaluate("() => new Promise((done) => (indexedDB.open('fedleaf /', 99).onsuccess = done))")
    page.reload()
    expect(page.locator("#notices")).to_contain_text("A newer version")


def test_local_words_reach_the_screen_and_the_table(page, served, colours, tmp_path):
    (words := tmp_path / "words.toml").write_text(
        'language = "sw"\n[crops]\nBeans = "Maharage"\n[names]\n"Leaf Rust" = "Kutu"\n'
        '[advice]\nleaf_rust = "<b>Ona</b>"\n[interface]\nnot_sure = "Hakuna uhakika"\nplant = "Mmea {number}"\n'
    )
    served.stop()
    served.start(colours, read_words(words))
    page.reload()
    photograph(page, "unclear")
    expect(answer(page)).to_have_text("Hakuna uhakika")
    next_plant(page)
    photograph(page, "rust")
    expect(page.locator("h1, #plant-name, .answer h2, #details .advice")).to_have_text(
        ["Maharage", "Mmea 2", "Kutu", "<b>Ona</b>"]
    )
    assert [(row["answer"], row["class"]) for row in table(page)] == [("Hakuna uhakika", ""), ("Kutu", "leaf_rust")]
