"""Filters against other libraries on the same input, and segmentation on generated and real leaves."""

import cv2
import numpy as np
import pytest
import scipy.ndimage
import scipy.signal
import skimage
from PIL import Image

from benchmarks.segmentation import overlap
from fedleaf_client.imaging import clustering, filters, gloar, preparation
from fedleaf_client.imaging.segmentation import LEAF, segment
from fedleaf_common.config.preprocessing import SEGMENTERS, Clustering, LeafCrop, Preparation, Segment
from fedleaf_simulations.demo.generated_leaves import draw_leaf
from support import SHAPE, SYMPTOMS


@pytest.fixture(scope="module")
def image():
    return filters.to_floats(np.asarray(draw_leaf(SHAPE, SYMPTOMS["black_spot"], np.random.default_rng(0))))


def painted(ground=(205, 205, 210)):
    """A green ellipse with a brown spot on grey, and its labels."""
    labels = cv2.circle(
        cv2.ellipse(np.zeros((200, 300), np.uint8), (150, 100), (100, 55), 0, 0, 360, 1, -1), (130, 95), 16, 2, -1
    )
    colours = np.array([ground, [60, 130, 50], [120, 70, 30]])[labels]
    return (colours + np.random.default_rng(0).normal(0, 3, colours.shape)).clip(0, 255).astype(np.uint8), labels


def test_median_matches_scipy(image):
    assert np.array_equal(filters.median(image, 5), scipy.ndimage.median_filter(image, (5, 5, 1), mode="mirror"))


def test_wiener_matches_scipy_away_from_the_border(image):
    ours, green = filters.wiener(image, 5)[..., 1], image[..., 1].astype(float)
    noise = scipy.ndimage.generic_filter(green, np.var, 5, mode="mirror").mean()
    np.testing.assert_allclose(ours[2:-2, 2:-2], scipy.signal.wiener(green, 5, noise)[2:-2, 2:-2], atol=1e-4)


def test_bilateral_matches_its_formula(image):
    offsets = np.mgrid[-2:3, -2:3]
    windows = skimage.util.view_as_windows(np.pad(image[..., 0], 2, "reflect"), 5)
    near = np.exp(-(offsets**2).sum(0) / (2 * 2**2)) * ((offsets**2).sum(0) <= 4)
    weights = near * np.exp(-((windows - image[..., 0, None, None]) ** 2) / (2 * 0.1**2))
    expected = (weights * windows).sum((2, 3)) / weights.sum((2, 3))
    np.testing.assert_allclose(filters.bilateral(image, 5, 2, 0.1)[..., 0], expected, atol=1e-3)


def test_clahe_is_opencvs_on_y_and_keeps_the_colours(image):
    yiq = skimage.color.rgb2yiq(image)
    yiq[..., 0] = cv2.createCLAHE(2, (8, 8)).apply(filters.to_pixels(yiq[..., 0])) / 255
    assert np.abs(filters.clahe(image, "yiq", 2, 8) - skimage.color.yiq2rgb(yiq).clip(0, 1)).mean() < 1e-4
    by_intensity = filters.clahe(image, "hsi", 2, 8)
    unclipped = (by_intensity.max(-1) < 1) & (np.ptp(by_intensity, axis=-1) > 0.02)
    before, after = (skimage.color.rgb2hsv(picture)[unclipped][:, 1] for picture in (image, by_intensity))
    np.testing.assert_allclose(after, before, atol=1e-4)
    assert np.abs(by_intensity - image).mean() > 0.01


def test_the_local_threshold_is_niblacks(image):
    grey = filters.luma(image)
    expected = grey >= skimage.filters.threshold_niblack(grey.astype(float), 31, k=0.2)
    assert (filters.above_local_threshold(grey, 31, -0.2) == expected).mean() > 0.999


def test_decorrelation_keeps_means_and_deviations_and_removes_correlation():
    mixed = 0.5 + np.random.default_rng(0).normal(0, 0.04, (64, 64, 3)) @ [[1, 0.8, 0.6], [0, 0.6, 0.3], [0, 0, 0.7]]
    before, after = mixed.reshape(-1, 3), filters.decorrelate(mixed).reshape(-1, 3)
    np.testing.assert_allclose([after.mean(0), after.std(0)], [before.mean(0), before.std(0)], atol=1e-4)
    np.testing.assert_allclose(np.corrcoef(after.T), np.eye(3), atol=1e-3)


def test_the_elbow_and_fuzzy_c_means_find_four_blobs():
    centres = np.array([[0, 0], [0, 40], [40, 0], [40, 40]])
    points = np.repeat(centres, 100, 0) + np.random.default_rng(0).normal(size=(400, 2))
    found = clustering.hybrid_centres(points, Clustering())
    assert sorted(found.round(-1).tolist()) == centres.tolist()
    assert clustering.fidelity_cost(points, Clustering()) == pytest.approx(0.5, abs=0.01)
    assert clustering.fidelity_cost(np.ones((9, 2)), Clustering()) == 0.5


@pytest.mark.parametrize("method", SEGMENTERS)
def test_each_method_finds_a_painted_leaf_and_its_spot(method):
    pixels, labels = painted()
    found = segment(pixels, method)
    assert overlap(found.labels > 0, labels > 0)[0] > 0.95
    assert overlap(found.labels == 2, labels == 2)[0] > 0.85
    assert found.affected == pytest.approx((labels == 2).sum() / (labels > 0).sum(), abs=0.01)


def test_dead_tissue_at_the_margin_is_lesion_and_a_shadow_is_background():
    pixels, _ = painted()
    pixels[85:115, 230:256], pixels[85:115, 40:54] = (45, 30, 25), (60, 60, 62)
    labels = segment(pixels).labels
    assert (labels[100, 248], labels[100, 46]) == (2, 0)


@pytest.mark.parametrize("method", ["ahkm-fcm", "otsu"])
def test_no_share_is_given_if_the_margin_may_be_dead_leaf_or_shadow(method):
    pixels, labels = painted()
    margin = cv2.ellipse(np.zeros_like(labels), (165, 100), (105, 55), 0, 0, 360, 1, -1) > labels
    pixels[margin] = (22, 14, 10) if method == "ahkm-fcm" else (90, 65, 62)
    found = segment(pixels, method)
    assert (found.found, found.affected, found.doubt) == (True, None, "unclear_margin")


def test_no_share_is_given_on_a_background_that_could_hide_dead_tissue():
    assert segment(painted(ground=(150, 115, 95))[0]).doubt == "brown_background"
    pixels, labels = painted(ground=(150, 150, 155))
    crumbs = cv2.resize(np.random.default_rng(0).uniform(0.5, 1.3, (25, 38)), (300, 200))
    assert segment(np.where(labels[..., None], pixels, pixels * crumbs[..., None]).astype(np.uint8)).doubt == (
        "patterned_background"
    )


@pytest.mark.parametrize("shape", [(100, 100), (1, 1), (20, 3000)])
def test_a_picture_without_a_leaf_is_neither_blanked_nor_measured(shape):
    for pixels in (
        np.full((*shape, 3), 90, np.uint8),
        np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8),
    ):
        found = segment(pixels)
        assert (found.affected, found.labels.shape, set(found.labels.flat)) == (None, shape, {LEAF})
        steps = Preparation(size=64, stages=(LeafCrop(), Segment()))
        picture = Image.fromarray(pixels)
        assert np.array_equal(preparation.prepare(picture, steps), preparation.prepare(picture, Preparation(size=64)))


def test_the_stages_crop_to_the_leaf_and_black_out_the_rest():
    prepared = preparation.prepare(Image.fromarray(painted()[0]), Preparation(size=64, stages=(LeafCrop(), Segment())))
    assert prepared.any(-1).mean() == pytest.approx(np.pi / 4 / 1.1**2, abs=0.04)


def test_real_field_photos_get_no_area_and_real_single_leaves_do(leaves):
    def segmented(pattern, step):
        photos = sorted(leaves.glob(f"{pattern}/*.jpg"))[::step]
        return [segment(np.asarray(Image.open(photo).convert("RGB"))) for photo in photos]

    field, plain = segmented("groundnut/*", 25), segmented("coffee/*", 25)
    assert np.mean([photo.found for photo in field]) < 0.1
    assert {photo.affected for photo in field + segmented("potato-java/late_blight", 1)} == {None}
    assert np.mean([photo.found for photo in plain]) > 0.9
    assert np.mean([photo.affected is not None for photo in plain]) > 0.8


def test_overlap_is_iou_and_dice():
    assert overlap(np.array([1, 1, 0, 0], bool), np.array([0, 1, 1, 0], bool)) == pytest.approx((1 / 3, 1 / 2))


def test_gloar_is_seeded_and_gentlest_on_a_black_frame(image):
    pixels, transform, views = filters.to_pixels(image), gloar.Gloar(), []
    for seed in (1, 1, 2):
        transform.set_random_seed(seed)
        views.append(transform(image=pixels)["image"])
    assert np.array_equal(views[0], views[1])
    assert not np.array_equal(views[0], views[2])
    assert (views[0].shape, views[0].dtype) == (pixels.shape, np.uint8)
    assert gloar.strength(0 * pixels) == 0.1
    assert gloar.strength(np.repeat(np.arange(256, dtype=np.uint8), 3).reshape(16, 16, 3)) == pytest.approx(1)
