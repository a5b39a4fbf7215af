"""A GPU that fails. The tests that need a real one skip without it."""

import numpy as np
import pytest
import torch

import support
from fedleaf_client.data.dataset import read_dataset
from fedleaf_client.training import device
from fedleaf_client.training.cache import TrunkCache
from fedleaf_client.training.trainer import LocalTrainer
from fedleaf_common.config.recipe import load_recipe
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from support import CLASSES, MOBILENET, make_lab


def test_a_gpu_that_cannot_run_a_kernel_is_passed_over_unless_it_is_asked_for(monkeypatch, capsys):
    def fail(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nmore")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", fail)
    assert device.pick_hardware("auto", Progress(), bfloat16=False).device.type == "cpu"
    assert "no kernel image is available for execution on the device). Using the CPU." in capsys.readouterr().err
    with pytest.raises(FedleafError, match="--device cpu"):
        device.pick_hardware("cuda", Progress(), bfloat16=False)


def test_a_gpu_short_of_memory_gives_up_its_cache_and_then_its_work(recipe, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(TrunkCache, "_can_hold", lambda cache, features: cache._device_room > 0)
    extractor = support.extractor(load_recipe(recipe), tmp_path / "cache", device="cpu")
    trainer = LocalTrainer(
        read_dataset(make_lab(tmp_path / "lab", CLASSES[:2], train=2, test=1), Progress()), extractor
    )
    start = {MOBILENET: np.zeros(extractor.backbones[MOBILENET].pin.length, np.float32)}
    expected = trainer.train(start, 1, {})[0][MOBILENET]
    extractor._backbone_pool.hardware = device.Hardware(torch.device("cuda"), torch.float32)

    def train():
        if extractor.hardware.device.type == "cuda":
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return trainer.train(start, 1, {})[0][MOBILENET]

    capsys.readouterr()
    assert np.array_equal(extractor.within_memory(train), expected)
    cache_note, cpu_note = capsys.readouterr().err.splitlines()
    assert "on disk only" in cache_note
    assert "Going on with the cpu" in cpu_note


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_run_ends_with_its_models_when_the_gpu_fills_up_in_a_round(recipe, tmp_path, monkeypatch, capsys):
    train = LocalTrainer.train

    def crowded(trainer, offsets, number, *rest, **options):
        if number == 2:
            torch.cuda.empty_cache()
            torch.cuda.set_per_process_memory_fraction(0.0)
        return train(trainer, offsets, number, *rest, **options)

    monkeypatch.setattr(LocalTrainer, "train", crowded)
    labs = [make_lab(tmp_path / name, CLASSES[:3]) for name in ("north", "south")]
    try:
        results = support.run(labs, tmp_path / "run", recipe, rounds=3, device="cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "Going on with the cpu" in capsys.readouterr().err
    assert (list(results.labs), [summary.left_out for summary in results.rounds]) == (["north", "south"], [{}] * 3)
