"""Trunk output: computed once for each photo's content, and the same however it is come by."""

import shutil
from collections import Counter

import numpy as np
import pytest
import torch

import support
from fedleaf_client.data import dataset, scanning
from fedleaf_client.data.dataset import read_dataset
from fedleaf_client.imaging.views import View
from fedleaf_client.models import tracing
from fedleaf_client.training.cache import FILE_NAME
from fedleaf_client.training.device import Hardware
from fedleaf_client.training.trainer import LocalTrainer
from fedleaf_client.training.trunks import TrunkRunner
from fedleaf_common.config.recipe import MemberRecipe, Recipe
from fedleaf_common.progress import Progress
from support import CLASSES, MOBILENET, RESNET, make_lab

pytestmark = pytest.mark.slow

TAILS = Recipe(members=[MemberRecipe(backbone=name, size=64) for name in (MOBILENET, RESNET)])
FROZEN = Recipe(members=[MemberRecipe(backbone=MOBILENET, size=64, frozen=True)])


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    root = make_lab(tmp_path_factory.mktemp("features") / "lab", CLASSES[:2], train=3, test=1)
    return read_dataset(root, Progress())


def trainer_of(lab, recipe, cache, **settings):
    return LocalTrainer(lab, support.extractor(recipe, cache, device="cpu", **settings))


def views_of(trainer, numbers=(0,), exact=False):
    return [
        View(trainer.own_pipeline.transform, p, number, exact) for number in numbers for p in trainer.dataset.photos
    ]


def count_calls(monkeypatch, owner, name, subject):
    counts = Counter()
    original = getattr(owner, name)

    def counting(*arguments, **options):
        counts[subject(*arguments)] += 1
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, counting)
    return counts


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_output_depends_on_neither_threads_nor_the_batch(lab, tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: dtype == torch.bfloat16)
    monkeypatch.setattr(Hardware, "threads", 4)
    trainer = trainer_of(lab, TAILS, tmp_path, cache_gb=0)
    views = views_of(trainer, numbers=(0, 1, 2))
    for name in (MOBILENET, RESNET):
        together = trainer.extractor.features(name, views)
        assert together.dtype == dtype
        for place in range(0, len(views), 5):
            assert torch.equal(trainer.extractor.features(name, [views[place]])[0], together[place])


def test_a_photo_is_decoded_once_for_all_its_views_and_trunks(lab, tmp_path, monkeypatch):
    trainer = trainer_of(lab, TAILS, tmp_path)
    decoded = count_calls(monkeypatch, dataset, "decode", lambda path, *_: path)
    views = views_of(trainer, numbers=(0, 1, 2))
    advanced = []
    trainer.extractor.prepare(views, lambda: advanced.append(1))
    trainer.extractor.features(RESNET, views)
    assert decoded == Counter(photo.path for photo in lab.photos)
    assert len(advanced) == len(views)


def test_a_later_run_pays_only_for_new_photos_wherever_they_lie(lab, tmp_path, monkeypatch):
    first = trainer_of(lab, FROZEN, tmp_path / "cache")
    (name,) = first.extractor.backbones
    expected = first.extractor.features(name, views_of(first))
    moved = shutil.copytree(lab.root, tmp_path / "moved")
    new = support.put(moved / "train" / CLASSES[0] / "new.jpg", support.noise(str(tmp_path)))
    scanned = count_calls(monkeypatch, scanning, "decode", lambda path, *_: path)
    decoded = count_calls(monkeypatch, dataset, "decode", lambda path, *_: path)
    second = trainer_of(read_dataset(moved, Progress()), FROZEN, tmp_path / "cache", seed=5)
    for exact in (False, True):
        second.extractor.features(name, views_of(second, exact=exact))
    assert scanned == decoded == {new: 1}
    (tmp_path / "cache" / FILE_NAME).unlink()
    assert torch.equal(second.extractor.features(name, views_of(first)), expected), "vectors are held in memory"
    assert decoded == {new: 1}


def test_a_trunk_that_computes_otherwise_gets_nothing_from_the_cache(lab, tmp_path):
    outputs = []
    for shift in (0, 50):
        trainer = trainer_of(lab, FROZEN, tmp_path)
        ((name, backbone),) = trainer.extractor.backbones.items()
        with backbone.using(np.zeros(backbone.pin.length, np.float32)) as model:
            model.mean += shift
        outputs.append(trainer.extractor.features(name, views_of(trainer)))
    assert not torch.allclose(*outputs, atol=1e-2)


def test_pytorch_serves_where_a_trunk_cannot_be_traced(lab, tmp_path, monkeypatch):
    traced = trainer_of(lab, FROZEN, tmp_path)
    (name,) = traced.extractor.backbones
    ways = count_calls(monkeypatch, TrunkRunner, "run", lambda runner, _: runner.is_threaded)
    expected = traced.extractor.features(name, views_of(traced))
    assert list(ways) == [True]
    monkeypatch.setattr(tracing, "graph_of", lambda *_: 1 / 0)
    plain = trainer_of(lab, FROZEN, tmp_path)
    torch.testing.assert_close(plain.extractor.features(name, views_of(plain)), expected, atol=1e-3, rtol=1e-3)
    assert list(ways) == [True, False]


def test_shared_test_photos_are_scored_once_in_any_order(lab, tmp_path, monkeypatch):
    trainer = trainer_of(lab, FROZEN, tmp_path)
    ((name, backbone),) = trainer.extractor.backbones.items()
    scored = count_calls(monkeypatch, trainer.extractor, "mapped", lambda name, *_: name)
    for number in [*range(20), *range(20)]:
        trainer.projected(name, np.full(backbone.pin.length, number, np.float32), lab.on("test"), exact=True)
    assert scored == {name: 20}
