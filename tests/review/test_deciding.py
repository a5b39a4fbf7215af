"""Saving decisions, and the command from end to end."""

import errno
import json
import shutil
from pathlib import Path

import pytest

from browsing import colour_model
from fedleaf_client.data.labels.decision_file import NAME
from fedleaf_client.review.decision_book import DecidedElsewhereError, Standing
from fedleaf_client.review.listing import listing
from fedleaf_client.training import passes
from fedleaf_common.errors import FedleafError
from reading import counts, read
from reviewing import BLOTCH, decide, paint, photo_at
from support import CLASSES, MOBILENET, make_lab, run


def test_a_decision_covers_copies_outlasts_the_review_and_can_be_taken_back(lab, review_of):
    shutil.copy(lab / "healthy/wrong.png", lab / "healthy/wrong copy.png")
    photos = {path: path.read_bytes() for path in lab.rglob("*.png")}
    before = counts(lab)
    decide(review_of(lab), "healthy/wrong.png", BLOTCH)
    assert counts(lab) == before | {"train/healthy": 12, f"train/{BLOTCH}": 14}
    assert f",relabel,'{BLOTCH},healthy," in (lab / NAME).read_text("utf-8")
    review = review_of(lab)
    assert not any("wrong" in suspect.path for suspect in listing(review).suspects)
    decide(review, "healthy/wrong copy.png", "healthy", decided=False)
    assert counts(lab) == before
    assert {path: path.read_bytes() for path in lab.rglob("*") if path.is_file() and path.name != NAME} == photos


def test_two_reviews_and_a_spreadsheet_lose_none_of_each_others_work(lab, review_of):
    first = review_of(lab)
    second = review_of(lab)
    (lab / NAME).write_text("March\nphoto;note;label\nhealthy/0.png;ask again;leaf_rust\nhealthy/2.png;torn;\n")
    decide(first, "healthy/wrong.png", "leaf_rust")
    with pytest.raises(DecidedElsewhereError):
        second.book.record(photo_at(second, "healthy/wrong.png"), Standing(None, True), Standing("healthy", False))
    decide(second, "healthy/0.png", None)
    rows = [line.split(",") for line in (lab / NAME).read_text("utf-8-sig").splitlines()]
    assert [row[:2] + row[5:] for row in rows] == [
        ["March"],
        ["photo", "decision", "note"],
        ["healthy/2.png", "", "torn"],
        ["healthy/wrong.png", "relabel", ""],
        ["healthy/0.png", "leave out", "ask again"],
    ]


def test_decisions_on_a_read_only_folder_are_kept_where_training_finds_them(lab, review_of, monkeypatch):
    decide(review_of(lab), "healthy/0.png", None)
    before = (lab / NAME).read_bytes()

    def refuse(path):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(Path, "touch", refuse)
    review = review_of(lab)
    decide(review, "healthy/wrong.png", "leaf_rust")
    assert (lab / NAME).read_bytes() == before
    assert read(lab).reading[-1] == f"Applied the decisions in {review.book.file}: 1 left out, 1 relabelled."


def test_a_photo_from_another_folder_joins_the_lab_once_it_is_labelled(lab, review_of, tmp_path):
    photo = paint(tmp_path / "field/a.png", "healthy")
    paint(tmp_path / "field/b.png", "healthy")
    decide(review_of(lab, tmp_path / "field"), photo, "healthy")
    assert counts(lab)["train/healthy"] == 14
    assert [found.path for found in review_of(lab).book.decided()] == [photo]
    with pytest.raises(FedleafError, match="lies in the lab's folder"):
        review_of(lab, lab / "healthy")


def test_a_new_class_needs_a_name_and_a_known_name_makes_none(lab, review_of):
    review = review_of(lab)
    for name in (" _ ", "rust?x", "a" * 201):
        with pytest.raises(FedleafError, match="Give the new class a name"):
            decide(review, "unlabelled/new.png", name)
    decide(review, "unlabelled/new.png", " Leaf Rust")
    assert counts(lab)["train/leaf_rust"] == 13


@pytest.mark.slow
def test_the_command_ranks_shows_a_runs_errors_and_shares_its_features_with_training(tmp_path, fedleaf, monkeypatch):
    lab = make_lab(tmp_path / "lab", CLASSES[:3], train=10)
    min((lab / "test" / CLASSES[2]).iterdir()).rename(lab / "test" / CLASSES[0] / "wrong.jpg")
    wrong = {"path": f"test/{CLASSES[0]}/wrong.jpg", "label": CLASSES[0], "suggested": CLASSES[2]}
    recipe = tmp_path / "solved.toml"
    recipe.write_text(f'[[members]]\nbackbone = "{MOBILENET}"\nsize = 64\nsolved = true\n')
    found = json.loads(fedleaf("review", lab, "--json", "--recipe", recipe)[1])
    assert found["suspects"][0].items() >= wrong.items()

    computed = []
    outputs_of = passes.outputs_of
    monkeypatch.setattr(passes, "outputs_of", lambda work, threads: computed.extend(work) or outputs_of(work, threads))
    run([lab], tmp_path / "run", str(recipe), rounds=2, alone=False)
    assert not [view for view in computed if view.photo.side == "train" and not view.exact]
    for given in (tmp_path / "run", tmp_path / "run/labs/lab", tmp_path / "run/labs/lab/model.onnx"):
        answers = json.loads(fedleaf("review", lab, "--json", "--recipe", recipe, "--run", given)[1])["wrong_answers"]
        assert any(answer.items() >= wrong.items() for answer in answers)
        assert all(answer["path"].startswith("test/") for answer in answers)


def test_the_command_refuses_with_the_next_step(lab, tmp_path, fedleaf):
    (tmp_path / "empty").mkdir()
    assert "holds no readable photos" in fedleaf("review", tmp_path / "empty")[0]
    assert "has no solved member" in fedleaf("review", lab, "--recipe", "tuned")[0]
    assert "holds no model" in fedleaf("review", lab, "--run", tmp_path / "empty")[0]
    foreign = colour_model(tmp_path / "model.onnx", labels="abc")
    assert "is one of the model's" in fedleaf("review", lab, "--run", foreign)[0]
