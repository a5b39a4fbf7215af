"""Borrowing a backbone, backbones of the user's own, frozen timm networks, and the model as a PyTorch module."""

import shutil

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from torch import nn

import support
from fedleaf_client.data import split
from fedleaf_client.data.dataset import read_dataset
from fedleaf_client.diagnosis.model import Model
from fedleaf_client.ensemble.members import Ensemble
from fedleaf_client.export import torch_model
from fedleaf_client.export.graph import graph_of
from fedleaf_client.export.torch_model import load_module
from fedleaf_client.models import families, pretrained, registry, weight_files
from fedleaf_client.models.backbone import Backbone
from fedleaf_client.models.registry import BackboneParts, register_backbone
from fedleaf_client.training.features import BackbonePool, FeatureExtractor
from fedleaf_client.training.state import TrainingState
from fedleaf_client.training.trainer import LocalTrainer
from fedleaf_common.config.ensemble_spec import EnsembleSpec
from fedleaf_common.config.preprocessing import Gamma
from fedleaf_common.config.recipe import Head, MemberRecipe, Recipe, load_recipe
from fedleaf_common.config.settings import Settings
from fedleaf_common.errors import FedleafError
from fedleaf_common.fusion.calibration import calibrated
from fedleaf_common.fusion.rules import soft_vote
from fedleaf_common.progress import Progress
from support import CLASSES, make_lab

TINY = MemberRecipe(backbone="tiny", size=32, learning_rate=5e-3)
REGNET = "regnetx_002.pycls_in1k"
SWIN = "swin_tiny_patch4_window7_224.ms_in1k"


def tiny():
    stages = [nn.Sequential(nn.Conv2d(n, 2 * n, 3, 2, 1), nn.GroupNorm(2, 2 * n), nn.ReLU()) for n in (8, 16)]
    return BackboneParts(stem=nn.Conv2d(3, 8, 3, 2, 1), stages=stages)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    register_backbone("tiny", tiny)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    root = make_lab(tmp_path_factory.mktemp("backbones") / "lab", CLASSES[:3], train=5, test=1)
    return split.split(read_dataset(root, Progress()))


def test_a_backbone_is_lent_to_one_borrower_at_its_own_weights_and_is_useless_afterwards():
    backbone = Backbone(TINY, None)
    pixels = torch.full((1, 32, 32, 3), 99, dtype=torch.uint8)
    moved = np.full(backbone.pin.length, 0.01, np.float32)
    with backbone.using(moved) as model:
        assert model(pixels).any()
        with pytest.raises(RuntimeError, match="already in use"), backbone.using(moved):
            pass
    with pytest.raises(RuntimeError, match="had ended"):
        model(pixels)
    with backbone.using(0 * moved) as model:
        assert not model(pixels).any()


def test_a_registered_backbone_starts_alike_each_time_and_is_pinned_by_its_weights():
    before = torch.get_rng_state()
    pretrained.load(TINY, None)
    assert torch.equal(torch.get_rng_state(), before)
    pin = Backbone(TINY, None).pin
    assert Backbone(TINY, None).pin == pin
    assert next(iter(pin.shapes)) == "tail.stage2.0.weight"
    register_backbone("tiny", lambda: [tiny(), tiny()][1])
    assert Backbone(TINY, None).pin.pretrained_sha256 != pin.pretrained_sha256


@pytest.mark.parametrize(
    ("name", "build", "message"),
    [
        ("ecnn", tiny, "already"),
        ("../mine", tiny, "cannot name"),
        ("tiny", nn.ReLU(), "with a function"),
        ("tiny", nn.ReLU, "must return BackboneParts"),
        ("tiny", lambda: BackboneParts([nn.Flatten()]), "must end in a map"),
        ("tiny", lambda: BackboneParts([nn.BatchNorm2d(3, track_running_stats=False)]), "GroupNorm"),
        ("another", tiny, "no pretrained backbone named tiny"),
    ],
)
def test_a_faulty_or_unregistered_backbone_is_refused(name, build, message):
    registry._registered.clear()
    with pytest.raises(FedleafError, match=message):
        register_backbone(name, build)
        Backbone(TINY, None)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (SWIN, {"img_size": 64, "embed_dim": 24, "depths": (1, 1, 1, 1)}),
        ("regnetx_002", {}),
        ("levit_128s", {"img_size": 64, "depth": (1, 1, 1)}),
        ("mobilevit_xxs", {}),
    ],
)
def test_a_frozen_network_of_any_family_gives_timms_own_pooled_features(name, options):
    network = timm.create_model(name, num_classes=0, **options).eval()
    pictures = torch.randn(2, 3, 64, 64)
    with torch.no_grad():
        expected = network(pictures)
        cut = families.cut(network, Recipe(members=[TINY], frozen=True).as_trained(TINY))
        torch.testing.assert_close(cut.trunk(pictures), expected)
    assert not any(weight.requires_grad for weight in cut.trunk.parameters())


def test_a_frozen_network_that_refuses_its_final_norm_gives_features_without():
    network = timm.create_model("hiera_tiny_224", embed_dim=8, stages=(1, 1, 1, 1)).eval()
    cut = families.cut(network, Recipe(members=[TINY], frozen=True).as_trained(TINY))
    assert cut.trunk(torch.zeros(1, 3, 224, 224)).shape == (1, 64)


def test_a_member_that_cannot_be_cut_is_refused_before_any_download(monkeypatch):
    monkeypatch.delattr(weight_files, "from_hub")
    swin = MemberRecipe(backbone=SWIN)
    with pytest.raises(FedleafError, match=r"members\.2\.backbone: .*cannot cut.*frozen = true"):
        pretrained.checked_recipe(Recipe(members=[TINY, swin]))
    with pytest.raises(FedleafError, match="has 2 stages"):
        pretrained.checked_recipe(Recipe(members=[MemberRecipe(backbone="tiny", tail_stages=3)]))
    beside = pretrained.checked_recipe(Recipe(members=[TINY, MemberRecipe(backbone=SWIN, frozen=True)]))
    assert {name: m.tail_stages for name, m in EnsembleSpec(beside).backbones.items()} == {
        "tiny": 1,
        f"{SWIN}.frozen": 0,
    }
    assert Recipe.model_validate_json(beside.model_dump_json()) == beside


def test_a_members_digest_is_that_of_earlier_releases():
    assert load_recipe("jute").members[0].digest == "b4ac7e2acd0f86c2ee6513ff42a049578f680e157c7a300b0fa6eea5baf158cb"


@pytest.mark.slow
def test_a_registered_and_a_frozen_member_are_averaged_exported_and_loaded_without_the_photos(tmp_path):
    weights = tmp_path / "weights"
    weights.mkdir()
    torch.manual_seed(0)
    safetensors.torch.save_file(timm.create_model(REGNET).state_dict(), weights / f"{REGNET}.safetensors")
    (recipe := tmp_path / "recipe.toml").write_text(
        '[[members]]\nbackbone = "tiny"\nsize = 32\nlearning_rate = 5e-3\nmax_weights = 10_000\n'
        f'[[members]]\nbackbone = "{REGNET}"\nsize = 32\nfrozen = true\n[fusion]\nrule = "soft_vote"\n'
    )
    labs = [make_lab(tmp_path / name, CLASSES[:2], train=4, test=1) for name in ("north", "south")]
    results = support.run(labs, tmp_path / "run", str(recipe), rounds=2, alone=False, weights=weights)
    for array in ("tail/tiny", f"projection/{REGNET}.frozen"):
        assert sorted(results.rounds[-1].summed[array]) == ["north", "south"]
    photo = shutil.copy(next(labs[0].rglob("*.jpg")), tmp_path / "leaf.jpg")
    shutil.rmtree(labs[0])
    folder = tmp_path / "run" / "labs" / "north"
    module = load_module(folder, weights)
    exported = Model(folder / "model.onnx")
    assert module.classes == exported.labels
    np.testing.assert_allclose(module(*module.read([photo]))[0].detach(), exported.probabilities(photo), atol=1e-4)


def test_a_round_returns_new_heads_and_a_repeated_one_starts_from_the_old(dataset, tmp_path):
    extractor = support.extractor(Recipe(members=[TINY]), tmp_path / "cache", local_heads=True)
    trainer = LocalTrainer(dataset, extractor)
    state = TrainingState(trainer, tmp_path / "state")
    before = state.heads["tiny"].copy()
    state.begin_round(1)
    result = trainer.train({"tiny": np.zeros(extractor.backbones["tiny"].pin.length, np.float32)}, 1, state.heads)
    assert np.array_equal(state.heads["tiny"], before)
    state.trained(1, result)
    assert not np.array_equal(state.heads["tiny"], before)
    state.begin_round(1)
    assert np.array_equal(state.heads["tiny"], before)


def saved(dataset, folder, spec):
    """Train for a round and store the model. Returns the probabilities that the lab scored for its test photos."""
    trainer = LocalTrainer(dataset, FeatureExtractor(spec, BackbonePool(Settings(), folder / "cache", Progress())))
    state = TrainingState(trainer, folder / "state")
    start = {name: np.zeros(backbone.pin.length, np.float32) for name, backbone in trainer.extractor.backbones.items()}
    state.offsets = trainer.train(start, 1, {})[0]
    state.validate(state.offsets, 1)
    ensemble = Ensemble(trainer, state, folder / "heads")
    ensemble.fit()
    fusion = soft_vote(len(spec.members))
    (folder / "model.onnx").write_text(str(spec))
    torch_model.save(folder, graph_of(ensemble, fusion), state.offsets, spec.own.head, 0.7, CLASSES[:3])
    return calibrated(fusion, ensemble.scores(ensemble.trainer.dataset.on("test")).probabilities, 0.7)


DENSE = {"kind": "dense", "layers": (32, 24), "batch_norm": "hidden", "epochs": 2}
ECNN = MemberRecipe(backbone="ecnn", size=32, tail_stages=3)
SPECS = {
    "anchors": EnsembleSpec(Recipe(members=[TINY.model_copy(update={"max_weights": 10_000})])),
    "concatenated": EnsembleSpec(Recipe(members=[TINY], head=Head(**DENSE, concatenate=True))),
    "fine-tuned": EnsembleSpec(Recipe(members=[ECNN], head=Head(**DENSE, fine_tune=True))),
    "issae": EnsembleSpec(Recipe(members=[TINY], head=Head(kind="issae", epochs=1, evaluations=1))),
    "own head": EnsembleSpec(Recipe(members=[TINY], head=Head(**DENSE)), Recipe(members=[TINY])),
    "twins": EnsembleSpec(Recipe(members=[TINY], preprocess=[Gamma(power=3)]), Recipe(members=[TINY])),
}


@pytest.mark.parametrize("kind", SPECS)
def test_the_module_gives_what_the_lab_scored_and_every_weight_has_a_gradient(dataset, tmp_path, kind):
    expected = saved(dataset, tmp_path, SPECS[kind])
    module = load_module(tmp_path)
    module.load_state_dict(module.state_dict())
    pictures = module.read(photo.path for photo in dataset.on("test"))
    np.testing.assert_allclose(module(*pictures).detach(), expected, atol=1e-5)
    pictures = [batch.double().requires_grad_() for batch in pictures]
    module.to(torch.float64)(*pictures)[:, 0].sum().backward()
    assert all(batch.grad.any() for batch in pictures)
    assert all(weight.grad is not None for weight in module.parameters())


def test_twin_members_of_one_ensemble_can_be_borrowed_together(tmp_path):
    common, own = FeatureExtractor(SPECS["twins"], BackbonePool(Settings(), tmp_path, Progress())).backbones.values()
    offset = np.ones(own.pin.length, np.float32)
    with common.using(offset) as first, own.using(2 * offset) as second:
        assert (first.projection.bias[0], second.projection.bias[0]) == (1, 2)


def test_a_home_gives_the_run_of_its_current_model_and_other_cases_are_explained(dataset, tmp_path):
    for number, kind in enumerate(("anchors", "twins"), 1):
        saved(dataset, tmp_path / "runs" / f"00{number}", SPECS[kind])
    with pytest.raises(FedleafError, match="holds no model"):
        load_module(tmp_path)
    shutil.copy(tmp_path / "runs" / "001" / "model.onnx", tmp_path)
    assert list(load_module(tmp_path).inputs) == ["photos"]
    register_backbone("tiny", lambda: [tiny(), tiny()][1])
    with pytest.raises(FedleafError, match="other weights of tiny"):
        load_module(tmp_path)
    (tmp_path / "runs" / "001" / "model.safetensors").unlink()
    with pytest.raises(FedleafError, match=r"0\.2\.0 or earlier"):
        load_module(tmp_path)
