"""The five published recipes at a small size. Their own backbones are tested in tests/client/test_heads.py."""

import json
import re
import shutil
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest

import fedleaf
from fedleaf_client.ensemble import model_choice
from fedleaf_common.config.ensemble_spec import OWN
from fedleaf_common.config.recipe import load_recipe, recipe_file
from fedleaf_common.errors import FedleafError
from fedleaf_server.checkpoint import Checkpoint
from fedleaf_simulations.demo import run as demo
from fedleaf_simulations.demo.generated_leaves import Symptom
from support import CLASSES, MOBILENET, RESNET, cli, make_lab, run, small_recipe

pytestmark = pytest.mark.slow

SMALL = "mobilenetv3_small_100.lamb_in1k"


def shrunk(name, folder, **changes):
    """A built-in recipe with every stage, but small pictures, few epochs and two small networks in place of three."""
    stand_ins = iter([RESNET, SMALL])
    text = re.sub(r"^size = .*\n", "", recipe_file(name).read_text(), flags=re.M)

    def member(match):
        backbone = "ecnn" if "ecnn" in match[0] else next(stand_ins, None)
        limit = "\nmax_weights = 300_000" if backbone == RESNET else ""
        return re.sub('backbone = ".*"', f'backbone = "{backbone}"\nsize = 64{limit}', match[0]) if backbone else ""

    text = re.sub(r"\[\[members]]\n(.+\n)+", member, text).replace("tail_stages = 2\n", "")
    for key, value in ({"epochs": 4, "evaluations": 3, "tune": 3} | changes).items():
        text = re.sub(rf"^{key} = .*$", f"{key} = {value}", text, flags=re.M)
    (folder / f"{name}.toml").write_text(text)
    return str(folder / f"{name}.toml")


@pytest.fixture(scope="module")
def five(tmp_path_factory, recipe):
    root = tmp_path_factory.mktemp("five")
    for name, (crop, shape, symptoms) in demo.LABS.items():
        demo.draw_lab(root / name, crop, shape, {"healthy": Symptom(), **symptoms}, {"train": 6, "val": 2, "test": 2})
        (root / name / "lab.toml").write_text(f'crop = "{crop}"\nrecipe = "{shrunk(name, root)}"\n')
    for photo in sorted((root / "cassava" / "train" / "mosaic").iterdir())[3:]:
        photo.unlink()
    results = run([root / n for n in demo.LABS], root / "run", None, common=recipe, masking=True, rounds=2, alone=False)
    return SimpleNamespace(root=root, results=results)


def test_five_labs_on_five_recipes_exchange_weights_and_tune_under_masking(five):
    results = five.results
    state = Checkpoint.load(five.root / "run" / "server")
    assert results.masked
    assert results.rounds[1].summed[f"tail/{MOBILENET}"] == sorted(demo.LABS)
    assert results.rounds[1].summed[f"tail/{RESNET}"] == ["groundnut", "jasmine", "jute", "plantifydr"]
    assert all(offset.any() for offset in state.current.offsets.values())
    assert results.labs["cassava"].local == ["ecnn"]
    assert results.fusion.backbones == [MOBILENET, OWN]
    assert results.fusion.trials[0].photos == 2 * (3 + 4 + 4 + 3 + 4)
    assert results.fusion.exchanges >= 2
    assert results.labs["groundnut"].own_fusion.startswith("Nonlinear")


@pytest.mark.parametrize("name", demo.LABS)
def test_each_recipes_model_predicts_what_it_did_in_training(five, name):
    model = fedleaf.load(five.root / "run" / "labs" / name / "model.onnx")
    measured = fedleaf.evaluate(model, five.root / name).model_dump()
    expected = five.results.labs[name].test.federated.model_dump()
    expected |= {"training_known": True, "left_out": 0, "unknown_classes": {}}
    assert measured == expected | {"calibration_error": pytest.approx(expected["calibration_error"], abs=1e-3)}
    # A model leaves out a member of weight 0, and with it the preprocessing that only that member needs.
    needed = load_recipe(name).preprocess if model.metadata.fusion.weights[1] else ()
    carried = model.metadata.preparation.stages if model.metadata.preparation else ()
    assert [step.stage for step in carried] == [step.stage for step in needed]


@pytest.fixture(scope="module")
def one_recipe(tmp_path_factory):
    """Two labs on the groundnut recipe, with the second's model and its probabilities for test photos in training."""
    root = tmp_path_factory.mktemp("one")
    labs = [make_lab(root / name, CLASSES[:3], train=10, test=2) for name in "ab"]
    (labs[0] / "train" / "wanted").mkdir()
    test_result = model_choice.test_result
    seen = []

    def capture(probabilities, *others):
        seen.append(probabilities["federated"])
        return test_result(probabilities, *others)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model_choice, "test_result", capture)
        results = run(labs, root / "run", shrunk("groundnut", root), rounds=2, alone=False)
    model = root / "run" / "labs" / "b" / "model.onnx"
    return SimpleNamespace(results=results, model=model, photos=labs[1], probabilities=seen[1])


def test_a_model_carries_its_recipes_preprocessing(one_recipe):
    stages = [stage.stage for stage in fedleaf.load(one_recipe.model).metadata.preparation.stages]
    assert stages == [stage.stage for stage in load_recipe("groundnut").preprocess] != []


def test_labs_on_one_recipe_share_its_backbones_and_use_its_fusion(one_recipe):
    results = one_recipe.results
    assert results.fusion.chosen.startswith("Nonlinear")
    assert list(results.rounds[0].server_steps) == [RESNET, SMALL]
    assert not results.labs["a"].trained_on_validation
    assert [port.name for port in onnxruntime.InferenceSession(one_recipe.model).get_inputs()] == ["prepared"]
    predicted = json.loads(cli("predict", one_recipe.model, one_recipe.photos / "test", "--json").stdout)
    found = sorted(list(entry["probabilities"].values()) for entry in predicted)
    np.testing.assert_allclose(found, sorted(one_recipe.probabilities.tolist()), atol=1e-3)


def test_a_lab_with_a_fitted_head_still_recognises_a_class_that_only_others_have(tmp_path, recipe):
    labs = [make_lab(tmp_path / name, CLASSES[:3]) for name in "ab"]
    for photo in (labs[0] / "train" / CLASSES[2]).iterdir():
        photo.unlink()
    (labs[0] / "lab.toml").write_text(f'crop = "testcrop"\nrecipe = "{shrunk("jasmine", tmp_path)}"')
    (labs[1] / "lab.toml").write_text(f'crop = "testcrop"\nrecipe = "{recipe}"')
    tested = run(labs, tmp_path / "run", None, common=recipe, rounds=6, alone=False).labs["a"].test.federated
    assert tested.per_class[CLASSES[2]].recall >= 0.75
    assert fedleaf.evaluate(fedleaf.load(tmp_path / "run/labs/a/model.onnx"), labs[0]).confusion == tested.confusion


def test_the_papers_frozen_form_works_for_one_lab_and_is_refused_where_nothing_would_be_shared(tmp_path):
    lab = make_lab(tmp_path / "a", CLASSES[:3])
    frozen = shrunk("jute", tmp_path, frozen="true")
    results = run([lab], tmp_path / "one", frozen, rounds=1, alone=False)
    assert results.labs["a"].test.federated.accuracy > 0.8
    assert {tuple(pin.parts) for pin in Checkpoint.load(tmp_path / "one" / "server").history.pins.values()} == {
        ("projection",)
    }
    other = shutil.copytree(lab, tmp_path / "b")
    with pytest.raises(FedleafError, match="Nothing would be shared"):
        run([lab, other], tmp_path / "two", frozen)
    (other / "lab.toml").write_text(f'recipe = "{small_recipe(tmp_path / "r.toml", RESNET)}"')
    with pytest.raises(FedleafError, match="Nothing would be shared"):
        run([lab, other], tmp_path / "two", None, common="none")


def test_a_backbone_that_does_not_exist_is_refused_with_its_file_and_key(tmp_path):
    with pytest.raises(FedleafError, match=r"r\.toml: members\.2\.backbone: .*Did you mean resnet18"):
        run([tmp_path / "unread"], tmp_path / "run", small_recipe(tmp_path / "r.toml", MOBILENET, "resnet18"))
