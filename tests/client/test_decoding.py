import io
import os
import struct
import subprocess
import sys
import threading
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageCms, ImageFile, ImageOps

from fedleaf_client.data import scanning
from fedleaf_client.data.dataset import read_dataset
from fedleaf_client.data.decoding import memory
from fedleaf_client.data.decoding.decode import FULL_SIZE, UnreadablePhotoError, decode, from_image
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


def profile(space, tags, kind=b"mntr", connection=b"XYZ "):
    """An ICC profile of version 2."""
    start, table, data = 132 + 12 * len(tags), b"", b""
    for name, tag in tags.items():
        table += name + struct.pack(">II", start + len(data), len(tag))
        data += tag + bytes(-len(tag) % 4)
    header = struct.pack(">I4xI4s4s4s12x4s88x", start + len(data), 0x02100000, kind, space, connection, b"acsp")
    return header + struct.pack(">I", len(tags)) + table + data


def curve(light):
    return b"curv" + struct.pack(">4xI", len(light)) + np.rint(65535 * light).astype(">u2").tobytes()


def rgb_profile(primaries, light):
    colours = [b"XYZ " + bytes(4) + np.rint(65536 * np.array(xyz)).astype(">i4").tobytes() for xyz in primaries]
    curves = dict.fromkeys((b"rTRC", b"gTRC", b"bTRC"), curve(light))
    return profile(b"RGB ", dict(zip((b"rXYZ", b"gXYZ", b"bXYZ"), colours, strict=True)) | curves)


RAMP = np.linspace(0, 1, 256)
SRGB_LIGHT = np.where(RAMP < 0.04045, RAMP / 12.92, ((RAMP + 0.055) / 1.055) ** 2.4)
P3 = rgb_profile([(0.5151, 0.2412, -0.0011), (0.292, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)], SRGB_LIGHT)
ADOBE = rgb_profile([(0.6097, 0.3111, 0.0195), (0.2053, 0.6257, 0.0609), (0.1492, 0.0632, 0.7446)], RAMP**2.2)
LEAF, LEAF_IN_P3 = (60, 140, 40), (83, 138, 55)


def colour_of(path):
    return pytest.approx(decode(path, 16).getpixel((3, 3)), abs=5)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF", "AVIF"])
@pytest.mark.parametrize(("icc", "stored"), [(P3, LEAF_IN_P3), (ADOBE, (92, 139, 51))], ids=["P3", "Adobe"])
def test_a_colour_profile_is_applied(tmp_path, kind, icc, stored):
    quality = {} if kind == "TIFF" else {"quality": 100}
    Image.new("RGB", (64, 64), stored).save(tmp_path / "photo", kind, icc_profile=icc, **quality)
    assert colour_of(tmp_path / "photo") == LEAF
    with Image.open(tmp_path / "photo") as opened:
        assert from_image(from_image(opened, 16), 16).getpixel((3, 3)) == colour_of(tmp_path / "photo")


def test_grey_and_cmyk_profiles_are_applied(tmp_path):
    Image.new("L", (9, 9), 55).save(tmp_path / "grey.png", icc_profile=profile(b"GRAY", {b"kTRC": curve(RAMP)}))
    assert colour_of(tmp_path / "grey.png") == (128, 128, 128)
    # Inks that are all grey: lightness falls to 50 under cyan, and to 0 under any other.
    corners = b"".join(bytes([{0: 255, 8: 128}.get(inks, 0), 128, 128]) for inks in range(16))
    matrix, unchanged = (65536 * np.eye(3)).astype(">i4").tobytes(), bytes(range(256))
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + matrix + 4 * unchanged + corners + 3 * unchanged
    inks = profile(b"CMYK", {b"A2B0": table}, b"prtr", b"Lab ")
    Image.new("CMYK", (9, 9), (255, 0, 0, 0)).save(tmp_path / "inks.jpg", icc_profile=inks)
    assert colour_of(tmp_path / "inks.jpg") == (119, 119, 119)


@pytest.mark.parametrize(
    "icc",
    [
        ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(),
        b"no profile",
        P3[:300],
        rgb_profile(np.zeros((3, 3)), RAMP),
        profile(b"GRAY", {b"kTRC": curve(RAMP)}),
    ],
    ids=["sRGB", "nonsense", "cut", "zeroed", "of another mode"],
)
def test_an_srgb_or_damaged_profile_changes_no_pixel(tmp_path, icc):
    PICTURE.save(tmp_path / "photo.png", icc_profile=icc)
    assert gap(decode(tmp_path / "photo.png", 16), PICTURE) == 0


@pytest.mark.parametrize("kind", ["HEIF", "AVIF"])
@pytest.mark.parametrize(
    ("primaries", "transfer", "stored", "expected"),
    [(12, 13, LEAF_IN_P3, LEAF), (9, 16, (97,) * 3, (100,) * 3), (9, 18, (96,) * 3, (117,) * 3), (1, 13, LEAF, LEAF)],
)
def test_colours_named_by_number_are_converted(tmp_path, kind, primaries, transfer, stored, expected):
    """The HDR greys are the grey cards of ITU-R BT.2408: 26 nits in PQ, and 38% in HLG."""
    Image.new("RGB", (64, 64), stored).save(data := io.BytesIO(), kind, quality=100)
    before, mark, after = data.getvalue().partition(b"colrnclx")
    (tmp_path / "photo").write_bytes(before + mark + struct.pack(">HH", primaries, transfer) + after[4:])
    assert colour_of(tmp_path / "photo") == expected


def test_a_heic_is_decoded_itself_and_not_its_preview(tmp_path):
    PICTURE.resize((192, 128)).save(tmp_path / "photo.heic", thumbnails=[96])
    assert decode(tmp_path / "photo.heic", 16).size == (192, 128)


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
@pytest.mark.parametrize(("name", "packing"), [("a.png", 1), ("a.tif", 1), ("a.tif", 5)])
def test_data_of_any_depth_in_a_16_bit_file_keeps_its_brightness(tmp_path, bits, mode, name, packing):
    values = np.asarray(PICTURE.convert(mode)).astype(np.uint16) << (bits - 8)
    values = values if mode == "L" else values[..., [2, 1, 0, 3][: len(mode)]]
    cv2.imwrite(str(tmp_path / name), values, [cv2.IMWRITE_TIFF_COMPRESSION, packing] if "tif" in name else [])
    assert gap(decode(tmp_path / name, 96), PICTURE.convert(mode)) == 0


@pytest.mark.parametrize(("white", "stray"), [(1, 1.2), (1, np.inf), (1, np.nan), (255, -np.inf), (4095, 0)])
def test_floats_keep_their_brightness_whatever_one_pixel_holds(tmp_path, white, stray):
    values = GREY * np.float32(white / 255)
    values[0, 0] = stray
    Image.fromarray(values).save(tmp_path / "photo.tif")
    assert gap(decode(tmp_path / "photo.tif", 96), Image.fromarray(GREY)) < 1


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_a_huge_photo_is_scaled_down_strip_by_strip_and_keeps_its_size_on_record(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("fedleaf_client.data.decoding.decode._MAX_KEPT_PIXELS", 4000)
    monkeypatch.setattr("fedleaf_client.data.decoding.depth._STRIP_PIXELS", 500)
    tags = Image.Exif()
    tags[0x0112] = 6
    PICTURE.save(tmp_path / "photo", kind, exif=tags, quality=95)
    picture = decode(tmp_path / "photo", 10**6)
    assert gap(picture, PICTURE.reduce(2).rotate(-90, expand=True)) < 3
    assert picture.info[FULL_SIZE] == (64, 96)


@pytest.mark.parametrize("progressive", [False, True])
def test_a_phones_200_megapixels_are_read_unless_they_must_be_held_whole(tmp_path, progressive):
    PICTURE.save(data := io.BytesIO(), "JPEG", progressive=progressive, subsampling=0)
    huge = data.getvalue().replace(struct.pack(">BHH", 8, 64, 96), struct.pack(">BHH", 8, 12240, 16320))
    if progressive:
        with pytest.raises(UnreadablePhotoError, match="800 MB"):
            decode(tmp_path, 96, huge)
    else:
        assert decode(tmp_path, 96, huge).info[FULL_SIZE] == (16320, 12240)


def test_a_thread_waits_until_there_is_room_for_its_photo(tmp_path):
    reader = threading.Thread(target=decode, args=(put(tmp_path / "photo.png"), 16))
    with memory.reserved(memory.MAX_BYTES):
        reader.start()
        reader.join(0.2)
        assert reader.is_alive()
    reader.join(30)
    assert not reader.is_alive()


@pytest.mark.parametrize("failure", [MemoryError(), OSError("broken data stream")])
def test_short_memory_is_neither_called_damage_nor_remembered(tmp_path, monkeypatch, failure):
    def fail(picture):
        raise failure

    paths = [put(tmp_path / "photo.png")]
    with monkeypatch.context() as short:
        short.setattr(ImageFile.ImageFile, "load", fail)
        short.setattr(memory, "is_short", lambda needed: isinstance(failure, OSError))
        assert b"not enough free memory" in scanning.survey(tmp_path, paths, lambda: None)["fault"][0]
    assert scanning.survey(tmp_path, paths, lambda: None)["fault"][0] == b""
    assert (memory.is_short(2**60), memory.is_short(1)) == (True, False)


def test_importing_leaves_pillows_limit_and_warnings_alone():
    program = (
        "import warnings, numpy, PIL.Image as I; state = lambda: (I.MAX_IMAGE_PIXELS, list(warnings.filters)); "
        "before = state(); import fedleaf_client.data.decoding.decode; assert state() == before"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "HEIF"])
def test_a_file_that_is_cut_short_is_refused(tmp_path, kind):
    noise(1, side=96).save(data := io.BytesIO(), kind)
    (tmp_path / "cut.jpg").write_bytes(data.getvalue()[: data.tell() // 2])
    with pytest.raises(UnreadablePhotoError):
        decode(tmp_path / "cut.jpg", 16)


@pytest.mark.parametrize(("height", "reason"), [(12000, "cut short"), (12288, "800 MB"), (16000, "250 megapixels")])
def test_the_limits_are_read_from_the_header(tmp_path, height, reason):
    header = b"IHDR" + struct.pack(">IIBBBBB", 16384, height, 1, 0, 0, 0, 0)
    chunks = struct.pack(">I", 13) + header + struct.pack(">I", zlib.crc32(header)) + struct.pack(">I", 99) + b"IDAT"
    (tmp_path / "huge.png").write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)
    with pytest.raises(UnreadablePhotoError, match=reason):
        decode(tmp_path / "huge.png", 16)


def test_without_the_extra_heic_photos_are_counted(tmp_path):
    fill(tmp_path, {"a": 1, "b": 1})
    for name in ("a/1.HEIC", "b/really heic.jpg"):
        PICTURE.save(tmp_path / name, "HEIF")
    assert len(read_dataset(tmp_path, Progress()).photos) == 4
    program = "import sys, runpy; sys.modules['pillow_heif'] = None; runpy.run_module('fedleaf')"
    out = subprocess.check_output([sys.executable, "-c", program, "inspect", "."], cwd=tmp_path, text=True)
    assert "HEIC photos are skipped (2)" in out
    assert "pip install pillow-heif" in out


def test_a_second_reading_opens_only_the_files_that_changed(tmp_path, monkeypatch):
    (fill(tmp_path, {"a": 3, "b": 3}) / "a" / "broken.jpg").write_text("no picture")
    before, opened = read_dataset(tmp_path, Progress()), []
    monkeypatch.setattr(scanning, "decode", lambda path, size, **how: opened.append(path.name) or decode(path, size))
    assert read_dataset(tmp_path, Progress()) == before
    assert opened == []
    changed = tmp_path / "a" / "1.png"
    dated = changed.stat()
    os.utime(put(changed, noise("other")), ns=(dated.st_atime_ns, dated.st_mtime_ns))
    put(tmp_path / "b" / "new.png")
    after = read_dataset(tmp_path, Progress())
    assert sorted(opened) == ["1.png", "new.png"]
    assert len(set(after.photos) - set(before.photos)) == 2


def test_a_damaged_or_unwritable_cache_changes_nothing(tmp_path, monkeypatch):
    lab = fill(tmp_path / "lab", {"a": 2, "b": 2})
    monkeypatch.setenv("FEDLEAF_CACHE", str(tmp_path / "cache"))
    before = read_dataset(lab, Progress())
    (stored,) = (tmp_path / "cache").rglob("*.npy")
    stored.write_bytes(stored.read_bytes()[:3000])
    assert read_dataset(lab, Progress()) == before
    monkeypatch.setenv("FEDLEAF_CACHE", str(stored))
    assert read_dataset(lab, Progress()) == before


def test_a_jpeg_with_several_pictures_gives_its_first(tmp_path):
    first, second = (Image.new("RGB", (64, 48), colour) for colour in ("green", "red"))
    first.save(tmp_path / "phone.jpg", "MPO", save_all=True, append_images=[second])
    assert decode(tmp_path / "phone.jpg", 32).getpixel((9, 9)) == pytest.approx((0, 128, 0), abs=3)


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_that_lacks_only_its_end_mark_is_read_and_a_cut_one_is_not(tmp_path, progressive):
    path = tmp_path / "panorama.jpg"
    noise(0, side=200).save(path, progressive=progressive)
    whole, expected = path.read_bytes(), decode(path, 200).tobytes()
    for trailer in (b"", b"\x01\xff\x22SEFT", bytes(99)):
        path.write_bytes(whole[:-2] + trailer)
        assert decode(path, 200).tobytes() == expected
    last_scan = whole.rfind(b"\xff\xc4")
    for cut in (whole[: len(whole) // 2], whole[:-300], whole[:-3000] + bytes(9000), whole[:last_scan]):
        path.write_bytes(cut)
        with pytest.raises(UnreadablePhotoError, match="cut short"):
            decode(path, 200)
