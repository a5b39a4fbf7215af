import numpy as np
import onnx
import pytest
import torch
from scipy.special import softmax

import support
from fedleaf_client.data.dataset import read_dataset
from fedleaf_client.diagnosis.metadata import Metadata, ModelClass
from fedleaf_client.diagnosis.model import Model
from fedleaf_client.ensemble.members import Ensemble
from fedleaf_client.export import exporter as export
from fedleaf_client.export.graph import MemberHeads, graph_of
from fedleaf_client.export.heat_cells import with_cells
from fedleaf_client.export.ood_detector import detector_for
from fedleaf_client.export.outputs import OutputModule
from fedleaf_client.export.strangeness import ByDistance
from fedleaf_client.models import tracing
from fedleaf_client.models.pooling import Pool, Statistics
from fedleaf_client.training.state import TrainingState
from fedleaf_client.training.trainer import LocalTrainer
from fedleaf_common.config.recipe import load_recipe
from fedleaf_common.errors import FedleafError
from fedleaf_common.fusion.calibration import calibrated
from fedleaf_common.fusion.rules import Fusion, fuse, soft_vote
from fedleaf_common.progress import Progress
from fedleaf_common.results import CalibrationInfo
from support import CLASSES, MOBILENET, RESNET, make_lab, small_recipe


@pytest.fixture(scope="module")
def exporting(tmp_path_factory):
    root = tmp_path_factory.mktemp("export")
    lab = read_dataset(make_lab(root / "lab", CLASSES[:3], train=3, test=2), Progress())
    extractor = support.extractor(load_recipe(small_recipe(root / "r.toml", MOBILENET, RESNET)), root / "cache")
    trainer, exporter = LocalTrainer(lab, extractor), export.Exporter()
    start = {name: np.zeros(backbone.pin.length, np.float32) for name, backbone in extractor.backbones.items()}
    offsets = trainer.train(start, 1, {}).changes
    ensemble = Ensemble(trainer, TrainingState(trainer, root / "track"), root / "heads")
    ensemble.state.offsets = offsets

    def write(path, fusion, temperature=0.7):
        graph = graph_of(ensemble, fusion)
        detector = detector_for(ensemble, graph, None)
        metadata = Metadata(
            classes=[ModelClass(label=c.label, folders=c.folders, source="own_photos") for c in lab.classes],
            untrained=[],
            size=64,
            kind="federated",
            backbones=list(offsets),
            fusion=fusion,
            generated=True,
            safeguards=CalibrationInfo(temperature=temperature, calibration_photos=0, familiar_photos=detector.photos),
        )
        answer = OutputModule(graph.members, temperature, detector.module)
        exporter.export(path, ensemble, graph, answer, metadata)
        return detector

    return write, lab.on("test"), softmax(trainer.logits(offsets, {}, lab.on("test"), exact=True), axis=-1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "weights"),
    [("majority_vote", (1, 0.5)), ("fuzzy_rank", (0.3, 1)), ("nonlinear", (1, 0.5)), ("weighted_average", (0, 1))],
)
def test_each_rule_exports_to_what_the_lab_scored(exporting, tmp_path, rule, weights):
    write, photos, members = exporting
    fusion = Fusion(rule=rule, weights=weights, means=(0.9, 0.7), deviations=(0.05, 0.08))
    detector = write(tmp_path / "model.onnx", fusion)
    onnx.checker.check_model(tmp_path / "model.onnx")
    model = Model(tmp_path / "model.onnx")
    readings, answers = [model.read(photo.path) for photo in photos], fuse(fusion, members).argmax(-1)
    np.testing.assert_allclose([r.probabilities for r in readings], calibrated(fusion, members, 0.7), atol=1e-4)
    np.testing.assert_allclose([r.strangeness for r in readings], detector.strangeness(photos, answers), rtol=1e-3)


@pytest.mark.slow
def test_a_model_that_disagrees_with_pytorch_is_not_kept(exporting, tmp_path, monkeypatch):
    honest = Model.probabilities
    monkeypatch.setattr(Model, "probabilities", lambda model, photo: honest(model, photo) + 0.01)
    with pytest.raises(FedleafError, match="differs from PyTorch"):
        exporting[0](tmp_path / "model.onnx", Fusion(rule="weighted_average", weights=(0, 1)))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("side", [7, 10, 28])
def test_the_hottest_cell_is_where_the_evidence_is(side):
    maps = torch.zeros(2, 2, side, side)
    maps[0, 0, 0, -1] = maps[1, 1, side // 2, 0] = side**2
    pool, answer = (
        Pool(),
        OutputModule(MemberHeads([torch.nn.Softmax(-1)], soft_vote(1)), 1, ByDistance(None, np.ones(2, np.float32))),
    )
    with with_cells(pool):
        probabilities, strangeness, heat = answer([pool(maps).view(2, -1, 2)])
    assert [divmod(int(own.argmax()), 7) for own in heat] == [(0, 6), (3, 0)]
    torch.testing.assert_close(probabilities, pool(maps).flatten(1).softmax(1), atol=1e-3, rtol=0)
    assert (strangeness > 1).all()


def test_the_cells_of_pooled_statistics_average_to_the_whole_and_show_where_a_map_differs():
    maps = torch.zeros(1, 2, 14, 14)
    maps[0, 0, :2, -2:] = 7
    pool = Statistics()
    with with_cells(pool):
        own, *cells = pool(maps)
    torch.testing.assert_close(own, torch.tensor([1 / 7, 0, 48**0.5 / 7, 0, 7, 0]), atol=1e-3, rtol=0)
    torch.testing.assert_close(torch.stack(cells)[:, 0].mean(), own[0])
    assert torch.stack(cells)[:, [0, 2]].argmax(0).tolist() == [6, 6]


@pytest.mark.slow
def test_labs_share_the_traces_of_the_trial_and_of_training(tmp_path, recipe, monkeypatch):
    traced = []
    trace = tracing._trace

    def noting(module, example, outputs, **options):
        traced.append(outputs[0])
        return trace(module, example, outputs, **options)

    monkeypatch.setattr(tracing, "_trace", noting)
    monkeypatch.setattr(tracing, "_traces", {})
    monkeypatch.setenv("FEDLEAF_CACHE", str(tmp_path / "cache"))
    labs = [make_lab(tmp_path / name, CLASSES[:count], train=3, test=1) for name, count in (("a", 2), ("b", 3))]
    results = support.run(labs, tmp_path / "run", recipe, rounds=1, alone=False, device="cpu")
    assert (traced.count("features"), traced.count("embedding")) == (1, 1)
    assert [len(Model(tmp_path / "run" / "labs" / name / "model.onnx").labels) for name in results.labs] == [2, 3]
    assert (tmp_path / "cache" / "features").is_dir()
