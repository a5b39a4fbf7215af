"""The papers' networks, heads, losses and balancing."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from fedleaf_client.data.dataset import read_dataset
from fedleaf_client.imaging import oversampling
from fedleaf_client.imaging.views import PLAIN, ViewTransform
from fedleaf_client.models import families
from fedleaf_client.models.ecnn import Ecnn
from fedleaf_client.training import head_fitting, issae
from fedleaf_client.training.head_fitting import Samples
from fedleaf_client.training.pipeline import require_private_stages
from fedleaf_common.config.preprocessing import Custom, Gamma, Preparation
from fedleaf_common.config.recipe import Augmentation, Balance, Head, MemberRecipe, load_recipe
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from support import CLASSES, make_lab


def weights_in(*modules):
    return sum(weight.numel() for module in modules for weight in module.parameters())


@pytest.mark.parametrize(
    ("name", "width"), [("densenet169", 1664), ("legacy_xception", 2048), ("inception_v3", 2048), ("vgg11", 512)]
)
@pytest.mark.parametrize("tail_stages", [0, 1])
def test_the_papers_networks_are_cut_without_changing_their_output(name, width, tail_stages):
    """With random weights. VGG-11 has the layout of VGG-16."""
    torch.manual_seed(0)
    network, pictures = timm.create_model(name, num_classes=0), torch.randn(2, 3, 80, 80)
    with torch.no_grad():
        network(torch.randn(4, 3, 80, 80))
        expected = network.eval().forward_features(pictures).mean((2, 3))
        cut = families.cut(network, MemberRecipe(backbone=name).model_copy(update={"tail_stages": tail_stages}))
        found = cut.tail(cut.trunk(pictures))
    assert found.shape == (2, width)
    assert (found - expected).norm() < 1e-3 * expected.norm()
    assert (weights_in(cut.tail) > 0) == bool(tail_stages)


def test_the_heads_have_the_sizes_of_our_readings():
    jute, cassava = load_recipe("jute").head, load_recipe("cassava").head
    assert weights_in(head_fitting.dense_head(5376, jute.layers, 3, jute)) == 2_886_659
    assert weights_in(Ecnn(), head_fitting.dense_head(128, cassava.layers, 5, cassava)) == 1_941_445


def test_focal_loss_and_class_weights():
    truth, logits = torch.tensor([0, 0, 0, 1]), torch.tensor([[0.8, 0.2, 1e-9]] * 4).log()
    weights = head_fitting.balanced_weights(truth, 3)
    assert weights.tolist() == pytest.approx([4 / 9, 4 / 3, 0])
    expected = -(3 * 4 / 9 * 0.2**2 * np.log(0.8) + 4 / 3 * 0.8**2 * np.log(0.2)) / 4
    assert float(head_fitting.focal_loss(logits, truth, 2, weights)) == pytest.approx(expected, rel=1e-5)


def blobs(count, shift=0):
    truth = torch.arange(count) % 3
    features = 3 * torch.eye(3, 20)[truth] + torch.randn(count, 20, generator=torch.Generator().manual_seed(count)) / 2
    return Samples(lambda rows, epoch: features[rows], (truth + shift) % 3)


def test_the_rate_halves_on_a_plateau_and_fitting_stops_early_at_its_best(monkeypatch):
    """The validation labels are wrong, so every epoch after the first is worse."""
    head, network, rates, first = Head(kind="dense", plateau=2, patience=5), torch.nn.Linear(20, 3), [], []
    real = head_fitting.epochs

    def watched(optimiser, *arguments):
        for loss in real(optimiser, *arguments):
            rates.append(optimiser.param_groups[0]["lr"])
            first.append(network.weight.detach().clone())
            yield loss

    monkeypatch.setattr(head_fitting, "epochs", watched)
    torch.nn.init.zeros_(network.weight)
    head_fitting.fit_dense(network, 3, blobs(90), blobs(30, shift=1), head)
    assert rates == pytest.approx([1e-3] * 3 + [5e-4] * 2 + [2.5e-4])
    assert torch.equal(network.weight, first[0])


def test_issae_learns_and_its_penalty_is_least_at_the_target():
    network = issae.tune(3, blobs(90), blobs(30), Head(kind="issae", epochs=20, evaluations=3), seed=0)
    assert (head_fitting.predict(network, blobs(60)).argmax(1) == blobs(60).truth).float().mean() > 0.9
    penalties = [float(issae.sparsity_penalty(torch.full((4, 2), mean), 0.1)) for mean in (0.1, 0.5)]
    assert penalties == pytest.approx([0, 2 * (0.1 * np.log(0.2) + 0.9 * np.log(1.8))], abs=1e-6)


def test_tiles_and_then_blends_fill_the_small_class(tmp_path):
    root = make_lab(tmp_path / "lab", CLASSES[:2], train=12, test=1)
    for number, path in enumerate(sorted((root / "train" / CLASSES[1]).iterdir())):
        Image.open(path).resize((100, 80)).save(path) if number < 2 else path.unlink()
    photos = read_dataset(root, Progress()).on("train")
    extra = oversampling.extra_samples(photos, Balance(tiles=True, smote=True), 64, seed=0)
    assert [type(sample) for sample in extra] == [oversampling.Tile] * 4 + [oversampling.Blend] * 6
    assert {tile.box[:2] for tile in extra[:4]} == {(0, 0), (64, 0)}, "the lower tiles are mostly padding"
    assert extra[0].whole != extra[1].whole
    assert len({sample.label for sample in extra}) == 1
    transform = ViewTransform(Preparation(size=64), Augmentation(), 0, ())
    assert not transform.pixels(max(extra[:4], key=lambda tile: tile.box), PLAIN)[:, 36:].any()
    for blend in extra[4:]:
        first, second = (transform.pixels(end, PLAIN).astype(float) for end in blend.ends)
        assert blend.ends[0] != blend.ends[1] and 0 < blend.share <= 0.5
        np.testing.assert_allclose(transform.pixels(blend, PLAIN), first + blend.share * (second - first), atol=0.51)


@pytest.mark.parametrize(("name", "stage"), [("cassava", "balance.smote"), ("plantifydr", "tune")])
def test_differential_privacy_refuses_stages_that_mix_photos(name, stage):
    require_private_stages(load_recipe("jasmine"), "north")
    with pytest.raises(FedleafError, match=f"mixes photos in .*{stage}"):
        require_private_stages(load_recipe(name), "north")


def test_differential_privacy_allows_only_the_stages_that_it_knows():
    recipe = load_recipe("default")
    require_private_stages(recipe.model_copy(update={"preprocess": (Custom(name="mine"),)}), "north")
    newcomer = Gamma.model_construct(stage="match_histograms")
    with pytest.raises(FedleafError, match="match_histograms"):
        require_private_stages(recipe.model_copy(update={"preprocess": (newcomer,)}), "north")
