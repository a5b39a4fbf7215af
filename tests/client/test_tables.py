"""Labels in tables, as spreadsheets, survey tools and labelling tools save them."""

import shutil
from collections import Counter
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedleaf_client.data import split
from fedleaf_client.data.labels.layout import read_layout
from fedleaf_common.storage import sheets
from reading import counts, followed, read, refusal
from support import fill, put

RIGHT = {"001": "=ré", "002": "ok", "003": "ok"}


@pytest.fixture
def photos(tmp_path):
    for name in ("001.jpg", "002.JPG", "003.png"):
        put(tmp_path / "images" / name)
    return tmp_path


def table(folder, content, name="labels.csv"):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def labels(path):
    lab = read(path)
    return {photo.path.stem: lab.classes[photo.label].label.lower() for photo in lab.photos}


@pytest.mark.parametrize(
    "content",
    [
        "photo,label\nimages/001.jpg,=ré\nimages/002.JPG,ok\nimages/003.png,ok\n",
        "\ufeffSurvey 2026;\r\n;\r\n Disease ; File Name\r\n'=ré;001.JPG\r\n\r\nOK ;002.jpg\r\nok;003.png\r\n",
        'sep=\t\nRow\tImage ID\tClass\n3\t1\t"=ré"\n1\t2\tok\n2\t3.0\tok\n'.encode("utf-16"),
        "photo;label\r\n001.jpg;=ré\r\n002.jpg;ok\r\n003.png;ok\r\n".encode("cp1252"),
        "D:\\field\\images\\001.jpg,=ré\rD:\\field\\images\\002.jpg,ok\rD:\\field\\images\\003.png,ok",
        "Foto|Mal\n001|=ré\n002|ok\n003|ok\n",
        'label,class name,image,notes\n0,=ré,001.jpg,\n1,ok,002.jpg,"a, b\nand 3"\n1,ok,003.png,\n',
        "Filename,Label,Species\n001.jpg,0,=ré\n002.jpg,1,ok\n003.png,1,ok\n",
        "image_id,farm,=ré,ok,unseen\n001,x,1,0,0\n002,x,0,1.0,0\n003,y,0,1,0\n",
        "id,who,choice,image\n3,1,=ré,/up/0a1b2c3d-001.jpg\n1,2,ok,/up/ffffffff-002.jpg\n2,1,ok,/up/12345678-003.png",
        "leaf/photo,by,leaf/disease,disease severity\n001.jpg,a,=ré,1\n002.jpg,a,ok,2\n003.png,b,ok,1\n",
        "url,label\nhttps://h/x/001.jpg?a=1,=ré\nhttps://h/?d=x%2F002.jpg,ok\nhttps://h/003.png,ok\n",
        'photo,label\n001.jpg,"{""choices"": [""=ré""]}"\n002.jpg,[\'ok\']\n003.png,"{""d"":""ok""}"\n',
        "photo,label\n001.jpg,=ré,\n002.jpg,ok\nphoto,label\n003.png,ok,,\n",
    ],
)
def test_a_csv_as_people_save_it(photos, content):
    for path in (table(photos, content), photos):
        lab = read(path)
        assert (labels(path), lab.name, lab.skipped) == (RIGHT, photos.name, ())


@given(
    st.lists(st.text("aeéñüßœ€ -", min_size=1, max_size=9), min_size=1, max_size=9),
    st.sampled_from(["utf-8", "utf-16", "cp1252"]),
)
def test_text_comes_back_in_each_encoding(tmp_path_factory, names, encoding):
    text = "photo,label\n" + "".join(f"{number}.jpg,x{name}x\n" for number, name in enumerate(names))
    (sheet,) = sheets.read(table(tmp_path_factory.getbasetemp(), text.encode(encoding)))
    assert [row.cells[1] for row in sheet.rows[1:]] == [f"x{name}x" for name in names]


def test_a_workbook_with_a_title_and_a_sheet_of_notes(photos):
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    sheet = book.create_sheet("Survey")
    for row in (["Leaves of 2026"], [], ["Photo", "Disease"], [1, "'=ré"], [2.0, "ok"], ["003.png", "ok"]):
        sheet.append(row)
    book.save(photos / "book.xlsx")
    assert labels(photos) == labels(photos / "book.xlsx") == RIGHT
    assert "the column Disease of book.xlsx#Survey" in read(photos).reading[0]
    book.copy_worksheet(sheet)["B5"] = "other"
    book.save(photos / "book.xlsx")
    assert followed(photos, labels) == [RIGHT, RIGHT | {"002": "other"}, {"001": "=ré", "003": "ok"}]


def test_a_table_beside_the_photos_with_many_rows_whose_photos_are_gone(photos):
    gone = "".join(f"gone{number},ok\n" for number in range(3000))
    path = table(photos, f"photo,label\n{gone}001,=ré\n002,ok\n003,ok\n", "labels/all.csv")
    for given_path in (photos, path):
        lab = read(given_path)
        assert (labels(given_path), len(lab.skipped), lab.name) == (RIGHT, 3000, photos.name)


def test_stored_names_with_a_hash_or_with_underscores_for_spaces(tmp_path):
    for name in ("x/leaf_one_1.jpg", "y/0a1b2c3d-two.jpg", "y/20260302-three.jpg"):
        put(tmp_path / name)
    path = table(tmp_path, "photo,label\nleaf one (1).jpg,a\ntwo.jpg,b\n20260301-three.jpg,b\n")
    assert labels(path) == {"leaf_one_1": "a", "0a1b2c3d-two": "b"}


def test_a_table_of_0_and_1_in_each_side(tmp_path):
    for side in fill(tmp_path, {"train": 2, "valid": 2}).iterdir():
        table(side, "filename, rust, spot\n0.png, 1, 0\n1.png, 0, 1\n", "_classes.csv")
    assert counts(tmp_path) == {f"{side}/{name}": 1 for side in ("train", "validation") for name in ("rust", "spot")}


def test_a_csv_gives_sides_crops_and_reasons_and_says_so(photos, capsys):
    rows = ["001.jpg,rust,Bean,train", "002.jpg,rust,Corn,Training", "003.png,rust,Corn,test", "004.jpg,rust,Corn,"]
    put(photos / "images" / "005.jpg")
    table(photos, "\n".join(["file,label,crop,split", *rows, "005.jpg,N/A,Corn,test", ",rust,,"]), "a.csv")
    assert counts(photos) == {"train/Bean___rust": 1, "train/Corn___rust": 1, "test/Corn___rust": 1}
    shown = "Classes come from the column label of a.csv. Photos: file (as images/001.jpg); sides: split; crops: crop."
    assert shown in capsys.readouterr().err
    assert read(photos).remarks == [
        "Skipped images/005.jpg: line 6 of a.csv gives it no class.",
        "Skipped 004.jpg: line 5 of a.csv lists it, but there is no such photo.",
        "Rows of a.csv that name no photo are not used (1): line 7",
    ]


@pytest.mark.parametrize("cell", ["a;b", "a b", '"a, b"', "\"['a', 'b']\"", "a\n003.png,b"])
def test_a_photo_with_several_diseases_is_named(photos, cell):
    lab = read(table(photos, f"photo,label\n001.jpg,a\n002.jpg,b\n003.png,{cell}\n"))
    assert (len(lab.photos), [entry.path.name for entry in lab.skipped]) == (2, ["003.png"])
    assert "several diseases" in lab.skipped[0].reason


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('photo,label\n001.jpg,"a\n002.jpg,b\n', "line 2: a quote is not closed"),
        ('photo,label,note\n001.jpg,a,"big\n002.jpg,b,\n003.png,b,2"\n', "line 2: a quote is not closed"),
        ('photo,"label\n001.jpg,a\n002.jpg,b\n', "line 1: a quote is not closed"),
        ("photo,label\n001.jpg,a\n002.jpg,blight, late\n", "line 3: this row has 3 cells"),
        ("photo,label,note\n001.jpg,a,\n002.jpg,blight, late,\n", "line 3: this row has 4 cells"),
        ("photo,label\n001.jpg,a\n002.jpg,????\n", "line 3: ???? has question marks"),
        ("photo,label,crop\n001.jpg,a,bean\n002.jpg,b,\n", "line 3: the crop in the column crop is blank"),
        ("photo,label,split\n001.jpg,a,train\n002.jpg,b,\n", "line 3: the split in the column split is blank"),
        ("photo,label,x\n001.jpg,a,train\n002.jpg,b,tset\n", "line 3: the column x holds tset"),
        ('photo,label\n001.jpg,"[{""x"": 1, ""labels"": [""a""]}]"\n', "line 2: the column label holds JSON"),
        ("photo,size,date\n001.jpg,1.5,2026-01-01\n002.jpg,2.5,2026-01-02\n", "one titled label"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_damaged_table_is_refused_with_its_line(photos, content, message):
    table(photos, content)
    assert message in refusal(photos)


@pytest.mark.parametrize(
    ("content", "readings"),
    [
        ("photo,label,corrected\n001,a,b\n002,b,c\n", [["train/a", "train/b"], ["train/b", "train/c"]]),
        ("photo,problem,condition\n1,a,x\n2,b,x\n3,b,y\n", [["train/a", "train/b"], ["train/x", "train/y"]]),
        ("photo,label,plant\n1,a,Bean\n2,b,Corn\n", [["train/Bean___a", "train/Corn___b"], ["train/a", "train/b"]]),
        ("photo,label,split\n1,a,uno\n2,b,uno\n3,b,dos\n", [["test/b", "train/a", "train/b"], ["train/a", "train/b"]]),
    ],
)
def test_a_table_with_two_readings_is_refused_with_advice_that_works(photos, content, readings):
    table(photos, content)
    assert [sorted(reading) for reading in followed(photos)] == readings


def test_two_columns_of_photos_and_two_tables_are_each_a_choice(photos):
    table(photos, "top,under,label\n001.jpg,002.jpg,a\n003.png,001.jpg,b\n")
    assert followed(photos, labels) == [{"001": "a", "003": "b"}, {"002": "a", "001": "b"}]
    table(photos, "photo,label\n001.jpg,a\n002.jpg,b\n")
    table(photos, "photo,label\n002.jpg,b\n003.png,c\n", "more.csv")
    assert [len(reading) for reading in followed(photos, labels)] == [2, 2, 3]


def test_a_mistyped_choice_is_named(photos):
    table(photos, "photo,label\n001.jpg,a\n002.jpg,b\n")
    for line, message in {
        'class_column = "lable"': "Choose from: photo, label",
        'table = "a.csv"': "table is a.csv",
    }.items():
        (photos / "lab.toml").write_text(f"[labels]\n{line}")
        assert message in refusal(photos)


def test_a_row_number_is_no_photo_while_another_column_holds_file_names(photos):
    assert "No column" in refusal(table(photos, "id,image,label\n1,gone.jpg,a\n2,lost.jpg,b\n"))


def test_a_csv_beside_class_folders(tmp_path):
    path = table(fill(tmp_path, {"rust": 2, "spot": 2}), "photo,label,plot\nrust/0.png,Rust,A\nspot/0.png,spot,A\n")
    assert Counter(photo.plot for photo in read(tmp_path).photos) == {"a": 2, None: 2}
    table(tmp_path, "photo,label\nrust/0.png,spot\nspot/0.png,rust\n")
    assert "rust/0.png lies in rust, but labels.csv calls it spot" in refusal(tmp_path)
    assert followed(tmp_path) == [counts(path), {"train/rust": 2, "train/spot": 2}]
    table(tmp_path, "photo,label\n0.png,a\n1.png,b\n")
    assert "0.png could be" in refusal(path)
    table(tmp_path, "photo,split\nrust/0.png,test\nspot/0.png,train\n")
    assert counts(tmp_path) == {"train/rust": 1, "test/rust": 1, "train/spot": 2}


@pytest.mark.parametrize("title", ["image_class_label", "mal"])
def test_a_table_is_never_passed_over_for_folders_of_visits(tmp_path, title):
    rows = "".join(f"{day}/{number}.png,{'xy'[number]}\n" for day in ("monday", "friday") for number in (0, 1))
    table(fill(tmp_path, {"monday": 2, "friday": 2}), f"photo,{title}\n{rows}")
    assert (followed(tmp_path)[0] if title == "mal" else counts(tmp_path)) == {"train/x": 2, "train/y": 2}


def test_a_missing_photo_lends_its_class_to_no_namesake_and_a_photo_named_image_is_no_title(tmp_path):
    for name in ("day1/2.jpg", "day2/1.jpg", "day2/image.jpg"):
        put(tmp_path / name)
    path = table(tmp_path, "image,label\nday1/1.jpg,rust\nday1/2.jpg,spot\nday2/image.jpg,ok\nimage.png,x\n")
    assert labels(path) == {"2": "spot", "image": "ok"}
    table(tmp_path, "image,label\nC:\\old\\1.jpg,rust\nC:\\old\\2.jpg,spot\n")
    assert labels(path) == {"1": "rust", "2": "spot"}


def test_plots_count_however_the_paths_are_spelt(tmp_path, monkeypatch):
    fill(tmp_path / "lab", {"rust": 1, "spot": 1})
    table(tmp_path / "lab", f"photo,plot\n{tmp_path}/lab/rust/0.png,1\nlab/spot/0.png,2\n")
    monkeypatch.chdir(tmp_path)
    for lab in (Path("lab"), tmp_path / "lab"):
        assert [photo.plot for photo in read_layout(lab)[1].photos] == ["1", "2"]


def test_renaming_a_lab_moves_no_plot_and_a_later_season_keeps_those_held_out(tmp_path):
    rows = "".join(f"{label}/{number}.png,p{number}\n" for label in "ab" for number in range(20))
    table(fill(tmp_path / "north", {"a": 20, "b": 20}), f"photo,plot\n{rows}")

    def sides(lab, **options):
        return {photo.digest: photo.side for photo in split.split(read(lab), **options).photos}

    before = sides(tmp_path / "north")
    assert set(before.values()) == {"train", "validation", "test"}
    assert sides(shutil.move(tmp_path / "north", tmp_path / "south")) == before
    trained = next(digest for digest, side in before.items() if side == "train")
    assert sides(tmp_path / "south", earlier={trained: "test"})[trained] == "test"


def test_too_many_rows_are_refused(photos, monkeypatch):
    monkeypatch.setattr(sheets, "MAX_ROWS", 2)
    assert "over the limit of 2 rows" in refusal(table(photos, "photo,label\n001.jpg,a\n002.jpg,b\n"))


def survey(folder, header, row, name="labels.csv", places=("images",)):
    """Thirty photos, dealt out to `places`, and a table. In `row`, {n} is a photo's number and {c} its class."""
    lines = [header]
    for n in range(30):
        (folder / places[n % len(places)]).mkdir(exist_ok=True)
        (folder / places[n % len(places)] / f"{n}.jpg").touch()
        lines.append(row(n).format(n=n, c=("rust", "ok", "scab")[n % 3]))
    table(folder, "\n".join(lines), name)
    return folder


def classes(path, known=()):
    return {photo.spelling for photo in read_layout(path, known.__contains__)[1].photos}


THREE = {"rust", "ok", "scab"}


@pytest.mark.parametrize(
    ("header", "row", "other"),
    [
        ("photo,problem,category", lambda n: "{n}.jpg,{c}," + ("leaf", "stem")[n % 2], {"leaf", "stem"}),
        ("photo,problem,sun,shade", lambda n: "{n}.jpg,{c}," + ("1,0", "0,1")[n % 2], {"sun", "shade"}),
        ("photo,Befund,Hof", lambda n: "{n}.jpg," + ("{c}," if n < 12 else ",") + "ab"[n % 2], {"a", "b"}),
        ("photo,label,farm", lambda n: "{n}.jpg," + str(n % 3) + ",{c}", {"0", "1", "2"}),
    ],
)
def test_a_column_that_only_looks_like_the_class_is_asked_about(tmp_path, header, row, other):
    readings = followed(survey(tmp_path, header, row), classes)
    assert readings in ([THREE, other], [other, THREE])
    assert classes(tmp_path, known=THREE) == THREE


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("submissions.csv", "photo,disease,quality", lambda n: "{n}.jpg,{c},valid"),
        ("labels.txt", "photo\tdisease", lambda n: "{n}.jpg\t{c}"),
        ("kobo.csv", "photo,d/rust,d/ok,d/scab", lambda n: "{n}.jpg," + ("1,0,0", "0,1,0", "0,0,1")[n % 3]),
        ("labels.csv", "photo,label", lambda n: "{n}.jpg," + ("{c}" if n else '"scab, mildew"')),
        ("train_subset0.csv", "photo,label", lambda n: "{n}.jpg,{c}"),
    ],
)
def test_exports_win_over_folders_of_visits(tmp_path, name, header, row):
    _, file_index = read_layout(survey(tmp_path, header, row, name, places=("may", "june")))
    assert {(photo.spelling, photo.side) for photo in file_index.photos} == {(name, "train") for name in THREE}


def test_a_table_of_renamed_photos_does_not_give_way_to_folders_of_visits(tmp_path):
    survey(tmp_path, "photo,label", lambda n: "DSC{n}.jpg,{c}", places=("may", "june"))
    assert followed(tmp_path, classes) == [{"may", "june"}]


def test_a_run_that_began_with_the_folders_goes_on_beside_a_table_of_details(tmp_path):
    survey(tmp_path, "photo,camera", lambda n: "{n}.jpg," + "ab"[n % 2], places=("rust", "ok", "scab"))
    assert "camera" in refusal(tmp_path)
    assert classes(tmp_path, known=THREE) == THREE


def test_crops_count_where_the_table_repeats_the_class_folders(tmp_path):
    survey(tmp_path, "photo,label,crop", lambda n: "{n}.jpg,{c}," + "ab"[n % 2], places=("rust", "ok", "scab"))
    assert classes(tmp_path) == {f"{crop}___{name}" for crop in "ab" for name in THREE}


def test_row_numbers_name_no_photos_beside_a_column_titled_as_theirs(tmp_path):
    survey(tmp_path, "row,image_id,label", lambda n: "{n},gone{n},{c}")
    assert "No column" in refusal(tmp_path / "labels.csv")


def test_a_quote_that_hides_shorter_rows_is_refused(tmp_path):
    survey(tmp_path, "photo,label,notes", lambda n: "{n}.jpg,{c}" + (',"big' if n == 5 else ""))
    assert "line 7: a quote is not closed" in refusal(tmp_path)
