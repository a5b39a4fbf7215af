import pytest

from fedleaf_client.data.near_misses import against, near, within
from fedleaf_common.classes.class_list import AgreedClass, read_class_list
from fedleaf_common.config.settings import Settings
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_simulations import sites
from reading import read
from support import fill


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Cescospora Leaf Spot", "cercospora_leaf_spot"),
        ("Cescospora", "Cercospora leaf disease"),
        ("rsut", "rust"),
        ("rust_1", "rust"),
        ("Healthy Leaf", "healthy"),
        ("Tomato Late blight", "late_blight"),
        ("Pepper_bell", "Bell pepper"),
        ("Mosaic Disease (CMD)", "mosaic"),
        ("Tomatoes", "tomatos"),
        ("maize", "Corn"),
    ],
)
def test_near_misses(first, second):
    assert near([first], [second], ["tomato"] if "blight" in first else []).item()


def test_different_names_are_no_near_misses():
    names = ["early blight", "late blight", "early leaf spot", "late leaf spot", "rust", "early rust", "leaf spot"]
    names += ["cbb", "cbsd", "cgm", "cmd", "stage 1", "stage 2", "potato", "tomato", "K deficiency", "N deficiency"]
    names += ["healthy", "unhealthy", "black rot", "black spot"]
    assert not near(names, names).any()
    assert not near(["Leaf_Spot"], ["leaf spot"]).item()


def test_slips_among_a_labs_own_labels_are_pointed_out(tmp_path):
    lines = within(read(fill(tmp_path, {"healthy": 3, "helthy": 1, "rust": 2, "rust.": 1, "spot": 1})))
    assert [line.partition(" put ")[2].partition(" under")[0] for line in lines] == [
        '"helthy" = "healthy"',
        '"rust." = "rust"',
    ]


@pytest.mark.parametrize(("crop", "cause"), [(None, "gives no crop"), ("sorghum", '"sorghum" is not on the agreed')])
@pytest.mark.parametrize("disease", ["rust", "smut"])
def test_a_missing_crop_is_named_in_place_of_healthy(tmp_path, crop, cause, disease):
    agreed = [AgreedClass(crop="bean", name=name) for name in ("healthy", "rust")]
    text = " ".join(against(read(fill(tmp_path, {"healthy": 1, disease: 1}), crop=crop), agreed))
    assert cause in text
    assert "healthy" not in text
    assert ("smut" in text) == (disease == "smut")


def test_a_simulation_points_out_misspelt_classes_and_crops(tmp_path):
    labs = {"a": ("jute", "Cescospora"), "b": ("jute", "cercospora"), "c": ("Jutte", "mosaic"), "d": ("bean", "rust")}
    for lab, (crop, name) in labs.items():
        (fill(tmp_path / lab, {name: 1, "healthy": 1}) / "lab.toml").write_text(f'crop = "{crop}"')

    def notes():
        labs = sites.read_labs(sorted(tmp_path.iterdir()), Settings(), Progress())
        shown = "\n".join(line for line, _ in sites.overview(labs))
        assert all(note in shown for lab in labs for note in lab.name_notes)
        return {lab.name: " ".join(lab.name_notes) for lab in labs}

    assert 'put "Cescospora" = "cercospora" under [aliases]' in notes()["a"]
    assert 'put crop = "jute"' in notes()["c"]
    assert notes()["d"] == ""
    (tmp_path / "a" / "lab.toml").write_text('crop = "jute"\n[aliases]\n"Cescospora" = "cercospora"')
    (tmp_path / "c" / "lab.toml").write_text('crop = "jute"')
    assert set(notes().values()) == {""}


@pytest.mark.parametrize(
    "content",
    [
        "crop,class\njute,Rust\njute,a b\n",
        "Agreed;\n\nClass; Crop\nRust;jute\n;\na b;jute",
        "jute___Rust\r\njute___a b",
        "crop,class\njute,Rust\njute,a\tb",
    ],
)
def test_a_class_list_as_people_write_it(tmp_path, content):
    (tmp_path / "classes.csv").write_text(content, encoding="utf-8-sig")
    listed = read_class_list(tmp_path / "classes.csv").classes
    assert [(entry.crop, entry.name) for entry in listed] == [("jute", "Rust"), ("jute", "a b")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("jute,rust\njute,spot", "no titles"),
        ("\n", "names no class"),
        ("crop,class\njute,ru\x1bst", "line 2: .* control"),
    ],
)
def test_an_unclear_class_list_is_refused(tmp_path, content, message):
    (tmp_path / "classes.csv").write_text(content)
    with pytest.raises(FedleafError, match=message):
        read_class_list(tmp_path / "classes.csv")
