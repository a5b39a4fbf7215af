import copy
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import timm
import torch

import support
from fedleaf_client.data.dataset import Photo, read_dataset
from fedleaf_client.ensemble import model_choice
from fedleaf_client.imaging.views import ViewTransform
from fedleaf_client.models import families, fast_layers, partial_layers, pooling, pretrained
from fedleaf_client.models.backbone import Backbone
from fedleaf_client.training.batches import round_batches
from fedleaf_client.training.cache import FILE_NAME
from fedleaf_client.training.device import pick_hardware
from fedleaf_client.training.trainer import LocalTrainer
from fedleaf_common.config.recipe import Augmentation, MemberRecipe, Recipe, Training, load_recipe
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from support import CLASSES, MOBILENET, RESNET, make_lab

MEMBERS = [MemberRecipe(backbone=MOBILENET, size=64)]


@pytest.mark.parametrize("name", ["mobilenetv3_large_100", "efficientnet_b0", "resnet18", "convnext_atto"])
def test_trunk_and_tail_compute_what_the_whole_network_did(name):
    torch.manual_seed(0)
    network, pictures = timm.create_model(name, num_classes=0), torch.randn(8, 3, 64, 64)
    with torch.no_grad():
        for _ in range(20):
            network(pictures)
        expected = network.eval()(pictures)
        cut = families.cut(network, MemberRecipe(backbone=name))
        torch.testing.assert_close(cut.tail(cut.trunk(pictures)), expected, atol=1e-3, rtol=1e-3)
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in (*cut.trunk.modules(), *cut.tail.modules()))


def test_a_transformers_trunk_is_its_early_blocks_with_patches_merged():
    network, pictures = timm.create_model("vit_tiny_patch16_224", img_size=32).eval(), torch.randn(2, 3, 32, 32)
    early = copy.deepcopy(network)
    early.blocks, early.norm = early.blocks[:-1], torch.nn.Identity()
    tokens = early.forward_features(pictures)
    trunk = families.cut(network, MemberRecipe(backbone="vit")).trunk
    torch.testing.assert_close(trunk(pictures), torch.stack([tokens[:, 0], tokens[:, 1:].mean(1)], 1))


def photos(count):
    return [Photo(Path(), f"{i:012x}", 0, "train") for i in range(count)]


@pytest.mark.parametrize(("count", "steps"), [(2, 4), (17, 4), (81, 6), (5000, 24)])
def test_steps_are_bounded_and_no_batch_is_empty(count, steps):
    batches = round_batches(photos(count), Recipe(members=MEMBERS), 1, 16, seed=0)
    assert len(batches) == steps
    assert all(1 <= len(batch) <= 16 for batch in batches)


def test_a_large_lab_works_through_all_its_photos_before_it_repeats_one():
    rounds = [round_batches(photos(768), Recipe(members=MEMBERS), number, 16, seed=0) for number in (1, 2, 3, 4)]
    seen = Counter(view for batches in rounds for batch in batches for view in batch)
    assert (len(seen), max(seen.values())) == (2 * 768, 1)


@pytest.mark.parametrize(("count", "rounds"), [(6145, 16), (13_900, 16), (81_000, 16), (1000, 1), (777, 2)])
def test_a_run_shows_every_training_photo(count, rounds):
    held = photos(count)
    batches = [b for n in range(1, rounds + 1) for b in round_batches(held, Recipe(members=MEMBERS), n, rounds, seed=0)]
    assert len({photo for batch in batches for photo, _ in batch}) == count
    assert max(map(len, batches)) == 16
    assert sum(map(len, batches)) < count + 16 * rounds


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    root = make_lab(tmp_path_factory.mktemp("training") / "lab", CLASSES[:3], train=3, test=1)
    return read_dataset(root, Progress())


def one_round(lab, cache, cache_gb=1, **training):
    extractor = support.extractor(Recipe(members=MEMBERS, training=Training(**training)), cache, cache_gb=cache_gb)
    trainer = LocalTrainer(lab, extractor)
    extractor.prepare(extractor.uncached(trainer.views_needed()), lambda: None)
    return trainer.train({MOBILENET: np.zeros(extractor.backbones[MOBILENET].pin.length, np.float32)}, 1, {})[0][
        MOBILENET
    ]


@pytest.mark.parametrize(
    ("native", "allowed", "dtype"),
    [(True, True, torch.bfloat16), (False, True, torch.float32), (True, False, torch.float32)],
)
def test_bfloat16_is_used_only_where_the_cpu_has_it(monkeypatch, native, allowed, dtype):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    assert pick_hardware("cpu", Progress(), bfloat16=allowed).dtype == dtype


def test_a_last_batch_of_one_photo_trains(lab, tmp_path):
    training = {"batch_size": 2, "min_steps": 1}
    batches = round_batches(lab.on("train"), Recipe(members=MEMBERS, training=Training(**training)), 1, 16, 0)
    assert len(batches[-1]) == 1
    change = one_round(lab, tmp_path, **training)
    assert np.isfinite(change).all()
    assert change.any()


def test_a_full_or_damaged_cache_changes_no_result(lab, tmp_path):
    expected = one_round(lab, tmp_path / "ample")
    stored = tmp_path / "ample" / FILE_NAME
    whole = stored.read_bytes()
    for gb in (0, (len(whole) - 1) / 1e9):
        assert np.array_equal(one_round(lab, tmp_path / "tight", cache_gb=gb), expected)
    assert (tmp_path / "tight" / FILE_NAME).stat().st_size < len(whole)
    for damaged in (whole[:100], whole[:-2000] + bytes(1000) + whole[-1000:]):
        stored.write_bytes(damaged)
        assert np.array_equal(one_round(lab, tmp_path / "ample"), expected)


def test_a_folder_of_weights_stands_in_for_the_hub(tmp_path, recipe):
    small = load_recipe(recipe)
    with pytest.raises(FedleafError, match="is missing"):
        support.extractor(small, tmp_path, weights=tmp_path)
    path = pretrained.copy_weights(MOBILENET, tmp_path)
    assert support.extractor(small, tmp_path, weights=tmp_path).digests == support.extractor(small, tmp_path).digests
    pretrained.copy_weights(RESNET, tmp_path).replace(path)
    path.with_suffix(".sha256").unlink()
    with pytest.raises(FedleafError, match="does not hold the weights"):
        support.extractor(small, tmp_path, weights=tmp_path)


def test_an_unknown_backbone_gets_a_suggestion():
    with pytest.raises(FedleafError, match=r"Did you mean resnet18\.a1_in1k"):
        pretrained.weights_file("resnet18", None)


@pytest.mark.parametrize(
    ("wins", "losses", "gains_classes", "expected"),
    [
        (6, 0, False, ("federated", "better")),
        (0, 6, False, ("alone", "better")),
        (1, 3, False, ("federated", "too_close")),
        (0, 0, False, ("federated", "too_close")),
        (0, 6, True, ("federated", "wanted_classes")),
    ],
)
def test_the_choice_of_model(wins, losses, gains_classes, expected):
    federated = np.array([True] * wins + [False] * losses, bool)
    choice = model_choice.choose(federated, ~federated, gains_classes=gains_classes)
    assert (choice.exported, choice.reason) == expected


@pytest.mark.parametrize(("name", "size"), [("mobilenetv3_large_100", 64), ("efficientnet_b0", 72)])
def test_the_faster_layers_give_pytorchs_own_gradients(name, size, monkeypatch):
    torch.manual_seed(0)
    network, pictures = timm.create_model(name, num_classes=0).double().eval(), torch.randn(2, 3, size, size).double()
    gradients = []
    for _ in range(2):
        cut = families.cut(copy.deepcopy(network), MemberRecipe(backbone=name, tail_stages=3))
        cut.tail(cut.trunk(pictures)).square().sum().log().backward()
        gradients.append({name: weight.grad for name, weight in cut.tail.named_parameters() if weight.requires_grad})
        monkeypatch.setattr(fast_layers, "speed_up", lambda tail: None)
        monkeypatch.setattr(pooling, "place_mean", lambda maps: maps.mean((2, 3), keepdim=True))
    assert list(gradients[0]) == list(gradients[1]), "their order is that of the stored offsets"
    torch.testing.assert_close(*gradients, rtol=1e-7, atol=1e-12)


@pytest.mark.parametrize("backbone", [MOBILENET, RESNET, "vit_tiny_patch16_224.augreg_in21k_ft_in1k"])
def test_a_narrowed_tail_starts_as_the_whole_one_and_merges_to_what_it_learned(backbone):
    pixels = torch.randint(256, (2, 64, 64, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    members = (MemberRecipe(backbone=backbone, size=64, tail_stages=2, max_weights=most) for most in (None, 300_000))
    wide, narrow = (Backbone(member, None) for member in members)
    assert 270_000 < narrow.pin.length <= 300_000 < wide.pin.length
    features = wide.trunk_output(pixels)
    with wide.using(np.zeros(wide.pin.length, np.float32)) as model:
        pretrained_embedding = model.embed(features)
    with narrow.using(np.zeros(narrow.pin.length, np.float32)) as model:
        torch.testing.assert_close(model.embed(features), pretrained_embedding, atol=1e-4, rtol=1e-4)
    with narrow.using(np.random.default_rng(0).normal(0, 1e-3, narrow.pin.length).astype(np.float32)) as model:
        learned = model.embed(features)
        assert (learned - pretrained_embedding).abs().max() > 0.01
        with partial_layers.merged(model):
            torch.testing.assert_close(model.embed(features), learned)
    with pytest.raises(FedleafError, match="Raise its max_weights"):
        Backbone(MemberRecipe(backbone=backbone, size=64, max_weights=1000), None)


def test_colour_changes_only_the_augmented_views(tmp_path):
    photo = read_dataset(make_lab(tmp_path / "lab", CLASSES[:2], train=1, test=0), Progress()).photos[0]
    steps = Recipe(members=[{"backbone": MOBILENET, "size": 64}]).preparation
    still = {"min_area": 1, "brightness": 0, "contrast": 0}
    usual, coloured = (ViewTransform(steps, Augmentation(**still, colour=colour), 0, []) for colour in (0, 0.4))
    assert (usual.pixels(photo, 0) == coloured.pixels(photo, 0)).all()
    assert np.abs(usual.pixels(photo, 1).mean((0, 1)) - coloured.pixels(photo, 1).mean((0, 1))).max() > 5
    assert usual.key(1) != coloured.key(1)
