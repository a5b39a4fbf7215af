"""The network's model: from a simulation, and from a server's folder that holds the same weights."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from starlette.testclient import TestClient

import fedleaf as api
from fedleaf_client.diagnosis import wording
from fedleaf_client.diagnosis.web.app import web_app
from fedleaf_client.diagnosis.web.local_words import LocalWords
from fedleaf_client.export import model_card
from fedleaf_client.export.exporter import Exporter
from fedleaf_client.export.network_model import NetworkModel, export_alone
from fedleaf_client.export.network_plan import NoNetworkModelError, plan_for
from fedleaf_client.models import tracing
from fedleaf_common.classes import names
from fedleaf_common.classes.class_list import AgreedClass, ClassList
from fedleaf_common.config.preprocessing import Segment
from fedleaf_server.checkpoint import Checkpoint
from fedleaf_server.deployment import withdrawal
from fedleaf_server.deployment.export import agreed_classes, current_model
from fedleaf_server.deployment.seasons import StartOptions, choose_run
from fedleaf_simulations.network import file_name
from processes import Site
from support import CLASSES, MOBILENET, make_lab, run

slow = pytest.mark.slow
WANTED = "aardvark wilt"


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    """Three labs of one crop, none of which has all its classes. One wants a class that nobody has."""
    root = tmp_path_factory.mktemp("network")
    classes = {"east": CLASSES[:3], "north": CLASSES[2:], "west": CLASSES[::2]}
    labs = [make_lab(root / lab, own, train=16) for lab, own in classes.items()]
    (root / "east" / "train" / WANTED).mkdir()
    recipe = root / "solved.toml"
    recipe.write_text(f'[[members]]\nbackbone = "{MOBILENET}"\nsize = 64\nsolved = true\n')

    def simulate():
        return run(labs, root / "run", str(recipe), rounds=4)

    file = root / "run" / "network" / "testcrop.onnx"
    return SimpleNamespace(root=root, recipe=str(recipe), again=simulate, results=simulate(), file=file)


@pytest.fixture
def site(simulated, tmp_path):
    """A server whose first run ended as the simulation did, and which has published the classes."""
    site = Site(tmp_path).init("east", "north", "west")
    first = choose_run(site.server.runs, StartOptions(rounds=4, recipe=simulated.recipe))
    Checkpoint.load(simulated.root / "run" / "server").save(first.folder)
    site.server.publish(listing(*(("testcrop", name) for name in [*CLASSES, WANTED]), ("maize", "rust")))
    return site


def listing(*entries):
    return ClassList(classes=[AgreedClass(crop=crop, name=name) for crop, name in entries])


@slow
def test_it_has_every_trained_class_and_its_figures_are_those_of_the_file_on_photos_never_trained_on(simulated):
    figures = simulated.results.network["testcrop"]
    model = api.load(simulated.root / "run" / figures.file)
    assert sorted(model.labels) == sorted(figures.classes) == sorted(CLASSES)
    assert [known.label for known in model.metadata.untrained] == figures.untrained == [WANTED]
    assert figures.photos == 36 and figures.accuracy > 0.8 and figures.sure_share > 0.6
    for lab, stored in figures.labs.items():
        scored = api.evaluate(model, simulated.root / lab)
        assert scored.model_dump(include=set(dict(stored))) == dict(stored)
    on_trained = api.evaluate(model, shutil.copytree(simulated.root / "north" / "train", simulated.root / "trained"))
    trained = sum(info.train for info in simulated.results.labs["north"].classes.values())
    assert (on_trained.training_known, on_trained.left_out) == (True, trained)


@slow
def test_it_is_evaluated_by_the_crop_and_aliases_of_a_lab(simulated, tmp_path):
    model = api.load(simulated.file)
    lab = shutil.copytree(simulated.root / "east" / "test", tmp_path / "lab")
    (lab / "black_spot").rename(lab / "mancha")
    (lab / "lab.toml").write_text('crop = "testcrop"\n[aliases]\nmancha = "black spot"\n')
    assert api.evaluate(model, lab).per_class["black_spot"].photos == 4
    (lab / "lab.toml").write_text('crop = "maize"\n')
    with pytest.raises(api.FedleafError, match="No class in"):
        api.evaluate(model, lab)


@slow
def test_it_declines_and_is_worded_as_no_labs(simulated):
    model = api.load(simulated.file)
    blanks = [Image.new("RGB", (64, 64), colour) for colour in ("black", "white", "blue")]
    assert {model.predict(blank).doubt for blank in blanks} == {"unfamiliar"}
    diagnosis = model.predict(next((simulated.root / "east" / "test" / CLASSES[1]).iterdir()))
    assert (diagnosis.label, diagnosis.unverified) == (CLASSES[1], False)
    assert wording.warning_keys(model.metadata) == ["warning_network"]
    with TestClient(web_app(model, LocalWords(), "127.0.0.1"), base_url="http://127.0.0.1") as page:
        assert page.get("/fedleaf-app.json").json()["crops"] == "Testcrop"


@slow
def test_its_card_is_in_the_file_and_beside_it(simulated):
    card = api.load(simulated.file).metadata.card
    assert (card.lineage, card.gain) == (simulated.results.lineage, simulated.results.gain)
    page = model_card.card_path(simulated.file).read_text()
    for text in (WANTED, "east (4 rounds)", f"{card.validation.scored} validation photos", "95% interval", "&lt;b&gt;"):
        assert text in page


@slow
def test_resuming_writes_it_only_if_it_is_damaged_and_then_without_a_new_trace(simulated, monkeypatch):
    whole = simulated.file.read_bytes()
    simulated.file.write_bytes(whole[:-9])
    monkeypatch.setattr(tracing, "_trace", None)
    assert simulated.again().network == simulated.results.network
    assert simulated.file.read_bytes() == whole
    monkeypatch.setattr(Exporter, "export_without_photos", None)
    monkeypatch.setattr(NetworkModel, "answers", None)
    assert simulated.again().network == simulated.results.network


@slow
def test_a_server_exports_the_last_complete_run_and_replaces_only_its_own_files(site, simulated, fedleaf):
    choose_run(site.server.runs, StartOptions(next_season=True))
    out = site.root / "models" / "leaf.onnx"
    error, said = fedleaf("server", "export", site.server.path, "--crop", "Test Crop", "--out", out)
    assert not error and "Run 1 knows" in said and f"lacks {WANTED}" in said
    assert out.read_bytes() == simulated.file.read_bytes()
    model_card.require_replaceable(out)
    for other in (simulated.root / "run" / "labs" / "east" / "model.onnx", site.root, site.root / "east.invite"):
        assert "already exists" in fedleaf("server", "export", site.server.path, "--crop=testcrop", "--out", other)[0]


@slow
def test_a_server_says_why_it_cannot_export(site, fedleaf, tmp_path):
    def refusal(crop, server=site.server):
        return fedleaf("server", "export", server.path, "--crop", crop, "--out", tmp_path / "model.onnx")[0]

    assert "Did you mean testcrop?" in refusal("tsetcrop")
    assert "knows none" in refusal("maize")
    site.server.publish(ClassList())
    assert "no list of classes" in refusal("testcrop")
    with site.server.roster.edit() as roster:
        roster.withdraw("east", by="lab")
    assert "not deleted yet" in refusal("testcrop")
    withdrawal.settle(site.server)
    assert "a lab has withdrawn" in refusal("testcrop")
    choose_run(site.server.runs, StartOptions())
    assert "No run is complete" in refusal("testcrop")
    assert not list(tmp_path.glob("model*"))


@slow
def test_there_is_no_model_that_could_not_decline_or_has_one_answer(site):
    shared = current_model(site.server)
    unlimited = shared.calibration.model_copy(update={"remoteness": {}})
    for change, reason in (
        ({"pins": {MOBILENET: ""}}, "no solved member"),
        ({"calibration": None}, "Too few labs"),
        ({"calibration": unlimited}, "when to decline"),
        ({"trained": names.sketch([names.class_key("testcrop", CLASSES[0], lab="")])}, "only Healthy Leaf"),
    ):
        with pytest.raises(NoNetworkModelError, match=reason):
            plan_for(replace(shared, **change), "testcrop", CLASSES)
    with pytest.raises(NoNetworkModelError, match="bare number"):
        plan_for(shared, "testcrop", ["0", "1"])
    plan = plan_for(replace(shared, pins=dict.fromkeys(shared.pins, "other")), "testcrop", CLASSES)
    with pytest.raises(NoNetworkModelError, match="other pretrained weights"):
        export_alone(plan, site.root / "model.onnx", None)


@slow
def test_preprocessing_that_labs_tune_keeps_the_recipes_settings_and_the_card_says_so(site):
    shared = current_model(site.server)
    recipe = shared.recipe.model_copy(update={"preprocess": (Segment(tune=20),)})
    export_alone(plan_for(replace(shared, recipe=recipe), "testcrop", CLASSES), site.root / "model.onnx", None)
    model = api.load(site.root / "model.onnx")
    assert model.metadata.preparation.stages == (Segment(),)
    assert "untuned" in model.metadata.card.limits[-1]
    assert not model.predict(np.zeros((64, 64, 3), np.uint8)).sure


@slow
def test_the_server_gives_the_pooled_gain_or_says_why_not(site, simulated, fedleaf):
    gain = simulated.results.gain
    status = json.loads(fedleaf("server", "status", site.server.path, "--json")[1])
    assert (status["gain"], status["gain_interval"]) == (gain.model_dump(), list(gain.interval))
    assert f"Of {gain.photos} validation photos at 3 labs" in fedleaf("server", "status", site.server.path)[1]
    state = Checkpoint.load(site.server.runs / "001")
    state.history.gain = None
    del state.history.receipts["west"]
    state.save(site.server.runs / "001")
    said = fedleaf("server", "status", site.server.path)[1]
    assert "no comparison with training alone" in said and "none came from west" in said


def test_the_crop_may_be_left_out_only_if_the_list_leaves_no_choice():
    assert agreed_classes(listing(("Maize", "rust"), (None, "healthy")), None) == ("Maize", ["rust", "healthy"])
    assert agreed_classes(listing((None, "rust")), None) == (None, ["rust"])
    with pytest.raises(api.FedleafError, match="Choose one with --crop"):
        agreed_classes(listing(("maize", "rust"), ("bean", "rust")), None)


def test_every_crop_gets_a_file_name_of_its_own_that_any_system_takes():
    assert [file_name(crop) for crop in ("Corn_(maize)", "小麦")] == ["Corn_(maize).onnx", "小麦.onnx"]
    crops = ["../up", "a/b", "a:b", "a\nb", "NUL", "con.x", "x" * 300, "x" * 301, "Unspecified", "no crop given"]
    files = [file_name(crop) for crop in crops]
    assert len({names.normalise(file) for file in files}) == len(crops)
    for file in files:
        assert len(file) < 70 and not set(file) & set("/:\n") and file.partition(".")[0] not in ("", "NUL", "con")
        assert "nspecified" not in file
