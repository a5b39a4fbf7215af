import numpy as np
import pytest
from PIL import Image

import fedleaf
from fedleaf_client.deployment import policy
from fedleaf_client.deployment.settings import LabSettings
from fedleaf_client.imaging import custom_stages
from fedleaf_client.imaging.custom_stages import register_stage
from fedleaf_client.imaging.preparation import prepare
from fedleaf_client.imaging.views import ViewTransform
from fedleaf_common.config.preprocessing import Custom, Preparation
from fedleaf_common.config.recipe import Augmentation, load_recipe
from fedleaf_common.errors import FedleafError
from fedleaf_server.deployment import seasons
from support import CLASSES, MOBILENET, make_lab, noise, run

MINE = Preparation(size=32, stages=(Custom(name="My-stage"),))


@pytest.fixture(autouse=True)
def nothing_registered(monkeypatch):
    monkeypatch.setattr(custom_stages, "_registrations", {})


@pytest.fixture
def recipe(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text(
        f'[[members]]\nbackbone = "{MOBILENET}"\nsize = 64\n[[preprocess]]\nstage = "custom"\nname = "My-stage"\n'
    )
    return str(path)


def invert_in_place(pixels):
    return np.subtract(255, pixels, out=pixels)


def test_a_stage_gets_and_gives_rgb_pixels():
    register_stage("My-stage", invert_in_place)
    picture = noise(0, side=32)
    assert np.array_equal(prepare(picture, MINE), 255 - np.asarray(picture))


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda pixels: None, "returned NoneType"),
        (Image.fromarray, "returned Image"),
        (lambda pixels: pixels / 255, "returned float64"),
        (lambda pixels: pixels[..., 0], r"shape \(32, 32\)\."),
        (lambda pixels: pixels[4:], r"shape \(28, 32, 3\)"),
        (np.random.default_rng(0).permutation, "two results for one photo"),
    ],
)
def test_what_a_stage_returns_is_checked(function, problem):
    register_stage("My-stage", function)
    with pytest.raises(FedleafError, match=f"My-stage .*{problem}"):
        prepare(noise(0), MINE)


@pytest.mark.parametrize(("name", "function"), [("", np.copy), ("a\nb", np.copy), (np.copy, "a"), ("a", "copy")])
def test_a_bad_registration_is_refused(name, function):
    with pytest.raises(FedleafError):
        register_stage(name, function)


def test_a_new_function_under_an_old_name_gets_nothing_from_the_cache():
    def keys():
        transform = ViewTransform(MINE, Augmentation(), 0, ())
        return {transform.key(0), transform.key(1)}

    register_stage("My-stage", np.copy)
    before = keys()
    assert keys() == before
    register_stage("My-stage", invert_in_place)
    assert keys().isdisjoint(before)


def test_a_deployed_lab_refuses_a_servers_stage_even_if_it_has_one_of_that_name(recipe):
    register_stage("My-stage", np.copy)
    with pytest.raises(FedleafError, match=r"refuses the server's run.*My-stage"):
        policy.check_recipe(load_recipe(recipe), LabSettings())


def test_a_server_does_not_start_with_a_stage_that_its_labs_would_refuse(recipe):
    with pytest.raises(FedleafError, match="no custom stage"):
        seasons._settings(None, seasons.StartOptions(recipe=recipe))


def test_the_preview_shows_the_stage(recipe, tmp_path):
    register_stage("My-stage", lambda pixels: np.full_like(pixels, (1, 2, 3)))
    lab = make_lab(tmp_path / "lab", CLASSES[:2], 3, 1)
    out = fedleaf.write_preview(lab, tmp_path / "preview.png", recipe=recipe, count=1)
    assert Image.open(out).getpixel((280, 100)) == (1, 2, 3)


@pytest.mark.slow
def test_the_stage_travels_by_name_in_the_model(recipe, tmp_path):
    lab = make_lab(tmp_path / "lab", CLASSES[:2], 6, 2)
    register_stage("My-stage", invert_in_place)
    run([lab], tmp_path / "run", recipe, rounds=1, alone=False)
    model = fedleaf.load(tmp_path / "run/labs/lab/model.onnx")
    pixels = np.asarray(noise(0, side=64))
    with_stage = model.predict(pixels).probabilities

    register_stage("My-stage", np.copy)
    assert model.predict(255 - pixels).probabilities == with_stage != model.predict(pixels).probabilities

    custom_stages._registrations.clear()
    with pytest.raises(FedleafError, match=r'register_stage\("My-stage"'):
        model.predict(pixels)
