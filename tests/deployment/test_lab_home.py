"""A lab's policy, its peers, and what its home remembers."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from fedleaf_client.data import split
from fedleaf_client.data.dataset import read_dataset
from fedleaf_client.deployment import policy, promotion, season
from fedleaf_client.deployment.home import Home
from fedleaf_client.deployment.peers import Peers
from fedleaf_client.deployment.settings import LabSettings
from fedleaf_client.finalisation import HELD_OUT_FILE, MODEL_FILE, HeldOut
from fedleaf_common import identity
from fedleaf_common.config.recipe import Recipe, load_recipe
from fedleaf_common.config.settings import Plan, given_settings
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_common.protocol.enrolment import RunConfig
from fedleaf_common.storage import files
from support import CLASSES, MOBILENET, make_lab


@pytest.mark.parametrize(
    ("member", "training", "problem"),
    [
        ({}, {"batch_size": 1, "min_steps": 1, "max_steps": 1}, "fewer than 32 photos"),
        ({"learning_rate": 1e-12}, {}, "too small to hide"),
        ({"backbone": "convnext_xlarge.fb_in22k"}, {}, "348 million weights"),
        ({"backbone": "os.system"}, {}, "no pretrained backbone"),
    ],
)
def test_a_servers_recipe_is_checked_against_the_labs_policy(member, training, problem):
    policy.check_recipe(load_recipe("default"), LabSettings())
    with pytest.raises(FedleafError, match=problem):
        policy.check_recipe(Recipe(members=[{"backbone": MOBILENET} | member], training=training), LabSettings())


def test_a_server_cannot_blank_a_labs_photos_or_tie_it_up_with_a_huge_head(tmp_path):
    photos = read_dataset(make_lab(tmp_path / "lab", CLASSES[:2], train=2, test=1), Progress()).photos
    for recipe in map(load_recipe, ("jasmine", "cassava")):
        policy.check_recipe(recipe, LabSettings())
        policy.check_preprocessing(recipe, photos)
    members, blanking = [{"backbone": MOBILENET}], {"stage": "adaptive_threshold", "deviations": 3, "keep": 0}
    with pytest.raises(FedleafError, match="almost nothing"):
        policy.check_preprocessing(Recipe(members=members, preprocess=[blanking]), photos)
    with pytest.raises(FedleafError, match="far more work"):
        policy.check_recipe(Recipe(members=members, head={"kind": "issae", "epochs": 1000}), LabSettings())


def test_the_server_sets_only_rounds_and_seed():
    briefing = RunConfig(run_id="0" * 32, rounds=201, seed=3, recipe=load_recipe("default"), continued=False)
    assert LabSettings(epsilon=2).for_run(briefing).plan == Plan(rounds=201, seed=3, epsilon=2)
    with pytest.raises(ValueError, match="epsilon"):
        RunConfig(**dict(briefing), epsilon=100)
    with pytest.raises(FedleafError, match="201 rounds"):
        policy.check_rounds(briefing.rounds, LabSettings())


def test_leaving_an_option_out_never_weakens_privacy(tmp_path):
    home = Home(tmp_path / "home")
    with home.claim():
        home.remember(home.settings({"epsilon": 3, "local_heads": True, "allow_two_labs": True}))
    (tmp_path / "lab.toml").write_text("Device = 'CPU'\n")
    later = home.settings(given_settings(LabSettings, tmp_path / "lab.toml", epsilon=None))
    assert (later.epsilon, later.local_heads, later.min_labs, later.device) == (3, True, 3, "cpu")


def test_a_changed_key_waits_for_the_right_fingerprint(tmp_path, capsys):
    old, new = (identity.public_pem(identity.new_key()) for _ in range(2))

    def accepted(key, lab="north", pin_new=True):
        return bool(Peers(tmp_path).accept({lab: key}, pin_new=pin_new, progress=Progress()))

    assert (accepted(old), accepted(new), accepted(old)) == (True, False, True)
    assert not accepted(old, "south", pin_new=False)
    assert identity.fingerprint(new) in capsys.readouterr().err
    with pytest.raises(FedleafError, match="not the fingerprint"):
        Peers(tmp_path).trust("north", identity.fingerprint(old))
    Peers(tmp_path).trust("North", identity.fingerprint(new).upper().replace("-", " "))
    assert (accepted(new), accepted(old)) == (True, False)


def test_a_resumed_run_leaves_new_photos_for_the_next_and_names_missing_ones(tmp_path):
    root, recipe = make_lab(tmp_path / "lab", CLASSES[:2]), load_recipe("default")
    briefing = RunConfig(run_id="0" * 32, rounds=2, seed=0, recipe=recipe, continued=False)
    extra = shutil.move(next(root.glob("train/*/*.jpg")), tmp_path)

    def resume(plan=Plan()):  # noqa: B008
        current = season.season_for(tmp_path / "runs", briefing)
        photos = season.photos_for(current, read_dataset(root, Progress()), begun=True)
        season.set_up(current, briefing, plan, recipe, {}, photos, begun=True)
        return photos.dataset

    began = resume()
    shutil.copy(extra, root / "train" / CLASSES[0] / "new.jpg")
    assert resume().photos == began.photos
    with pytest.raises(FedleafError, match="local_heads = False"):
        resume(Plan(local_heads=True))
    began.photos[0].path.unlink()
    with pytest.raises(FedleafError, match=f"Photos have changed.*{began.photos[0].path.name}"):
        resume()


@pytest.mark.parametrize(("mistakes", "replaced"), [(0, True), (1, False)])
def test_a_worse_model_does_not_replace_the_current_one(tmp_path, monkeypatch, mistakes, replaced):
    lab = split.split(read_dataset(make_lab(tmp_path / "lab", CLASSES[:2], train=20), Progress()))
    truth = {photo.path: photo.label for photo in lab.photos}
    perfect = SimpleNamespace(metadata=lab, probabilities=lambda path: np.eye(2)[truth[path]])
    monkeypatch.setattr(promotion, "Model", lambda path: perfect)
    right = {photo.digest: index >= mistakes for index, photo in enumerate(lab.on("validation"))}
    files.save(tmp_path / HELD_OUT_FILE, HeldOut(right=right))
    outcome = promotion.compare(tmp_path, tmp_path, lab)
    assert (outcome.replaced, outcome.right_before) == (replaced, len(right))


def test_a_current_model_from_elsewhere_is_kept_when_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(promotion, "opens", lambda model: True)
    files.write_atomically(tmp_path / MODEL_FILE, b"the lab's own")
    files.write_atomically(tmp_path / "runs" / "001" / MODEL_FILE, b"new")
    promotion.install(tmp_path, tmp_path / "runs" / "001")
    assert (tmp_path / MODEL_FILE).read_bytes() == b"new"
    assert (tmp_path / "runs" / "001" / "model-before.onnx").read_bytes() == b"the lab's own"
