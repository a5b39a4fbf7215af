from collections import Counter, defaultdict

import pytest
from PIL import Image, ImageEnhance

from fedleaf_client.data import split
from fedleaf_client.data.dataset import grouped, read_dataset
from fedleaf_common.config.settings import Plan, Settings
from fedleaf_common.progress import Progress
from fedleaf_simulations import sites
from fedleaf_simulations.partition import deal
from support import fill, noise, put

CHANGES = {
    "flipped": lambda picture: picture.transpose(Image.Transpose.FLIP_TOP_BOTTOM),
    "turned": lambda picture: picture.transpose(Image.Transpose.ROTATE_90),
    "halved": lambda picture: picture.reduce(2),
    "squeezed": lambda picture: picture.resize((150, 150)).transpose(Image.Transpose.TRANSVERSE),
    "darker": lambda picture: ImageEnhance.Brightness(picture).enhance(0.7),
}


def textured(*seed):
    return noise(*seed).resize((128, 128), Image.Resampling.BICUBIC)


def read(root):
    return grouped([read_dataset(root, Progress())])[0]


def members(photos, key):
    found = defaultdict(set)
    for photo in photos:
        found[getattr(photo, key)].add(photo.path.stem)
    return sorted(map(sorted, found.values()))


def test_copies_of_real_photos_are_found_and_other_photos_are_not(leaves, tmp_path):
    for name in ("coffee/healthy", "groundnut/rust", "plantvillage/Corn___healthy", "plantvillage/Tomato___healthy"):
        for number, path in enumerate(sorted((leaves / name).glob("*.jpg"))[:60]):
            stem, picture = (
                tmp_path / name.replace("/", " ") / f"{name[:15].replace('/', '')}{number}",
                Image.open(path),
            )
            put(stem.with_suffix(".jpg"), picture)
            changes = CHANGES | ({"tilted": lambda p: p.rotate(30)} if picture.width == picture.height else {})
            for change, apply in changes.items() if number < 5 else ():
                put(stem.with_name(f"{stem.name}+{change}.jpg"), apply(picture))
    groups = members(read(tmp_path).photos, "original")
    assert len(groups) == 240
    assert all(len({stem.partition("+")[0] for stem in group}) == 1 for group in groups)


def test_many_copies_form_one_group_and_blank_pictures_none(tmp_path):
    for number in range(40):
        put(tmp_path / "a" / f"{number}.jpg", textured("one").rotate(90 * number).resize((60 + number // 8,) * 2))
        put(tmp_path / "b" / f"blank {number}.png", Image.new("RGB", (40, 40), (number, 90, 0)))
    assert sorted(map(len, members(read(tmp_path).photos, "original"))) == [1] * 40 + [40]


@pytest.fixture(scope="module")
def copied(tmp_path_factory):
    root = tmp_path_factory.mktemp("copied")
    for number in range(150):
        for change in ("flipped", "turned", "halved"):
            put(root / "ab"[number % 2] / f"{number}+{change}.jpg", CHANGES[change](textured(number)))
    return read(root)


def test_a_group_stays_whole_in_every_split_fold_and_deal(copied):
    drawn = split.split(copied)
    for lab in (
        drawn,
        split.fold(copied, 1, 3),
        *deal(drawn, Plan(labs_per_site=4)),
        *deal(drawn, Plan(labs_per_site=4, partition="dirichlet")),
    ):
        assert set(Counter((p.path.stem.partition("+")[0], p.side) for p in lab.photos).values()) == {3}
    assert [len(drawn.on(side)) / 450 for side in ("validation", "test")] == pytest.approx([0.15, 0.2], abs=0.08)


def test_a_copy_of_a_photo_that_an_earlier_run_trained_on_is_not_scored(copied):
    tested = split.split(copied).on("test")[0]
    (lab,), _ = split.separate([split.split(copied)], {tested.digest})
    assert [photo.side for photo in lab.photos if photo.original == tested.original] == ["train"] * 3


def test_a_test_photo_with_a_copy_in_any_training_folder_is_kept_out(tmp_path):
    north = fill(tmp_path / "north", {"train/a": 2, "train/b": 2, "val/a": 1, "test/a": 1})
    south = fill(tmp_path / "south", {"train/c": 2, "train/d": 2, "val/c": 1, "test/c": 1})
    for name, folder in (("own", south / "train" / "c"), ("theirs", north / "train" / "a")):
        put(folder / f"{name}.jpg", textured(name))
        put(south / "test" / "c" / f"{name}.jpg", CHANGES["squeezed"](textured(name)))
    (_, lab), _ = split.separate(sites.read_labs([north, south], Settings(), Progress()), set())
    assert [photo.path.name for photo in lab.on("test")] == ["0.png"]
    assert lab.notes == ("Test photos of which a copy is trained on, here or in another lab, are not scored (2).",)


@pytest.mark.parametrize("plots", [3, 4, 6, 20])
def test_a_plot_stays_on_one_side_and_every_side_gets_one(tmp_path, plots):
    rows = [f"{n}.png,{'ab'[n // plots % 2]},{n % 2},P{n % plots}" for n in range(80)]
    (fill(tmp_path, {"photos": 80}) / "labels.csv").write_text("\n".join(["file,label,Plant no,Plot ID", *rows]))
    lab = split.split(read(tmp_path))
    assert len({(photo.plot, photo.side) for photo in lab.photos}) == plots
    assert {photo.side for photo in lab.photos} == {"train", "validation", "test"}
