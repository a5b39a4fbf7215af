import io
import os
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from fedleaf_client.photos import survey
from fedleaf_client.photos.collection import read_collection
from fedleaf_client.photos.decode import UnreadablePhotoError, decode, from_image
from fedleaf_common.progress import Progress
from support import fill, noise, put

PICTURE = noise("smooth", side=4).resize((96, 64), Image.Resampling.BICUBIC)
GREY = np.asarray(PICTURE.convert("L"))


def gap(picture, expected):
    return np.abs(np.asarray(picture, float) - np.asarray(expected.convert("RGB"))).mean()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_applied_once(tmp_path, kind, orientation):
    tagged = PICTURE.copy()
    tagged.getexif()[0x0112] = orientation
    PICTURE.save(tmp_path / "photo.jpg", kind, exif=tagged.getexif().tobytes(), quality=95 if kind != "TIFF" else None)
    assert gap(decode(tmp_path / "photo.jpg", 96), ImageOps.exif_transpose(tagged)) < 4


@pytest.mark.parametrize(("kind", "mode"), [("JPEG", "CMYK"), ("PNG", "RGBA"), ("PNG", "RGB"), ("TIFF", "RGB")])
def test_an_open_picture_is_treated_as_its_file_and_left_as_it_was(tmp_path, kind, mode):
    tags = Image.Exif()
    tags[0x0112] = 6
    PICTURE.convert(mode).save(tmp_path / "photo", kind, exif=tags)
    with Image.open(tmp_path / "photo") as opened, Image.open(tmp_path / "photo") as untouched:
        made = from_image(opened, 96)
        assert made.tobytes() == decode(tmp_path / "photo", 96).tobytes()
        assert made.size == from_image(made, 96).size == (64, 96)
        made.paste("red", (0, 0, 64, 96))
        assert (opened.tobytes(), opened.mode, opened.size) == (untouched.tobytes(), mode, untouched.size)


def test_broken_tags_beside_the_orientation_do_no_harm(tmp_path):
    entries = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 4, b"bad\0")
    PICTURE.save(tmp_path / "photo.jpg", exif=b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4))
    assert decode(tmp_path / "photo.jpg", 96).size == (64, 96)


@pytest.mark.parametrize(
    ("stored", "kind", "expected"),
    [
        (PICTURE.convert("CMYK"), "JPEG", PICTURE),
        (PICTURE.convert("CMYK"), "TIFF", PICTURE),
        (PICTURE.convert("LAB"), "TIFF", PICTURE),
        (PICTURE.quantize(), "PNG", PICTURE.quantize()),
        (PICTURE.quantize(), "GIF", PICTURE.quantize()),
        (PICTURE, "BMP", PICTURE),
        (PICTURE.convert("LA"), "PNG", Image.fromarray(GREY)),
        (Image.new("RGBA", (9, 9), (9, 9, 9, 0)), "WEBP", Image.new("RGB", (9, 9), "white")),
        (Image.fromarray(GREY.astype("<u2") * 257), "PNG", Image.fromarray(GREY)),
        (Image.fromarray((GREY.astype("<u2") * 256).astype(">u2")), "TIFF", Image.fromarray(GREY)),
        (Image.fromarray(GREY.astype(np.int32) * 257), "TIFF", Image.fromarray(GREY)),
        (Image.fromarray(GREY / np.float32(255)), "TIFF", Image.fromarray(GREY)),
    ],
)
def test_every_mode_becomes_eight_bit_colour_whatever_the_ending(tmp_path, stored, kind, expected):
    stored.save(tmp_path / "photo.jpg", kind)
    assert gap(decode(tmp_path / "photo.jpg", 96), expected) < 5


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "HEIF"])
def test_a_file_that_is_cut_short_is_refused(tmp_path, kind):
    noise(1, side=96).save(data := io.BytesIO(), kind)
    (tmp_path / "cut.jpg").write_bytes(data.getvalue()[: data.tell() // 2])
    with pytest.raises(UnreadablePhotoError):
        decode(tmp_path / "cut.jpg", 16)


@pytest.mark.parametrize(("height", "reason"), [(12288, "cut short"), (16000, "more than 250 megapixels")])
def test_the_pixel_limit_lies_above_phones_and_is_read_from_the_header(tmp_path, height, reason):
    header = b"IHDR" + struct.pack(">IIBBBBB", 16384, height, 1, 0, 0, 0, 0)
    chunks = struct.pack(">I", 13) + header + struct.pack(">I", zlib.crc32(header)) + struct.pack(">I", 99) + b"IDAT"
    (tmp_path / "huge.png").write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)
    with pytest.raises(UnreadablePhotoError, match=reason):
        decode(tmp_path / "huge.png", 16)


def test_without_the_extra_heic_photos_are_counted(tmp_path):
    fill(tmp_path, {"a": 1, "b": 1})
    for name in ("a/1.HEIC", "b/really heic.jpg"):
        PICTURE.save(tmp_path / name, "HEIF")
    assert len(read_collection(tmp_path, Progress()).photos) == 4
    program = "import sys, runpy; sys.modules['pillow_heif'] = None; runpy.run_module('fedleaf')"
    out = subprocess.check_output([sys.executable, "-c", program, "inspect", "."], cwd=tmp_path, text=True)
    assert "HEIC photos are skipped (2)" in out
    assert "pip install pillow-heif" in out


def test_a_second_reading_opens_only_the_files_that_changed(tmp_path, monkeypatch):
    (fill(tmp_path, {"a": 3, "b": 3}) / "a" / "broken.jpg").write_text("no picture")
    before, opened = read_collection(tmp_path, Progress()), []
    monkeypatch.setattr(survey, "decode", lambda path, size: opened.append(path.name) or decode(path, size))
    assert read_collection(tmp_path, Progress()) == before
    assert opened == []
    changed = tmp_path / "a" / "1.png"
    dated = changed.stat()
    os.utime(put(changed, noise("other")), ns=(dated.st_atime_ns, dated.st_mtime_ns))
    put(tmp_path / "b" / "new.png")
    after = read_collection(tmp_path, Progress())
    assert sorted(opened) == ["1.png", "new.png"]
    assert len(set(after.photos) - set(before.photos)) == 2


def test_a_damaged_or_unwritable_cache_changes_nothing(tmp_path, monkeypatch):
    lab = fill(tmp_path / "lab", {"a": 2, "b": 2})
    monkeypatch.setenv("FEDLEAF_CACHE", str(tmp_path / "cache"))
    before = read_collection(lab, Progress())
    (stored,) = (tmp_path / "cache").rglob("*.npy")
    stored.write_bytes(stored.read_bytes()[:3000])
    assert read_collection(lab, Progress()) == before
    monkeypatch.setenv("FEDLEAF_CACHE", str(stored))
    assert read_collection(lab, Progress()) == before
