from collections import Counter

import numpy as np
import pytest

from benchmarks import scenarios
from fedleaf_client.data.snapshot import fingerprint
from fedleaf_common.config.settings import Plan, Settings, load_settings
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_simulations import sampling, sites
from support import fill


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return fill(tmp_path_factory.mktemp("partition") / "site", dict.fromkeys("abcdef", 60))


def labs_of(site, **options):
    return sites.read_labs([site], load_settings(None, **options), Progress())


def held(labs):
    counts = [Counter(photo.label for photo in lab.photos if photo.side != "test") for lab in labs]
    return np.array([[own[label] for label in range(6)] for own in counts])


@pytest.mark.parametrize("partition", ["even", "dirichlet", "quantity", "lacking"])
def test_every_photo_goes_to_one_lab_and_the_test_photos_to_all(site, partition):
    (whole,), labs = labs_of(site), labs_of(site, labs_per_site=6, partition=partition)
    dealt = sorted(photo.digest for lab in labs for photo in lab.photos if photo.side != "test")
    assert dealt == [photo.digest for photo in whole.photos if photo.side != "test"]
    for lab in labs:
        assert lab.on("test") == whole.on("test")
        assert {photo.label for photo in lab.on("validation")} <= {photo.label for photo in lab.on("train")}


def test_each_partition_skews_what_it_says(site):
    def table(partition, skew=None):
        return held(labs_of(site, labs_per_site=6, partition=partition, skew=skew))

    assert np.ptp(table("even").sum(1)) <= 1
    assert table("dirichlet", 0.1).max(0).mean() > 2 * table("dirichlet", 100).max(0).mean()
    sizes = table("Quantity")
    assert sizes.sum(1).max() > 3 * sizes.sum(1).min()
    assert (np.ptp(sizes / sizes.sum(0), axis=1) < 0.06).all()
    assert ((table("lacking", 0.5) == 0).sum(1) == 3).all()


def test_the_partition_has_a_seed_of_its_own(site):
    def prints(**options):
        return [fingerprint(lab) for lab in labs_of(site, labs_per_site=4, partition="dirichlet", **options)]

    assert prints() == prints(seed=1) != prints(partition_seed=1)


def test_the_strongest_skew_leaves_each_lab_two_classes(site):
    assert ((held(labs_of(site, labs_per_site=40, partition="dirichlet", skew=0.01)) > 0).sum(1) >= 2).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"partition": "dirichlet"}, "needs labs_per_site"),
        ({"partition": "zipf", "labs_per_site": 2}, "'even', 'dirichlet'"),
        ({"skew": 0.5, "labs_per_site": 2}, "skew needs a partition"),
        ({"partition": "lacking", "skew": 0.9, "labs_per_site": 3}, "cannot each lack 5 of 6"),
        ({"labs_per_site": 200}, "too few photos for 200 labs"),
        ({"labs_per_site": 3, "train_per_class": 20, "test_per_class": 5}, "has only 60 photos"),
        ({"crops": "maize"}, "hold only: site"),
    ],
)
def test_a_partition_that_cannot_be_made_says_why(site, options, message):
    with pytest.raises(FedleafError, match=message):
        labs_of(site, **options)


def test_the_options_give_the_twelve_labs_of_the_benchmark(leaves, tmp_path):
    folders = [leaves / name for name in ("groundnut", "coffee", "beans", "plantvillage")]
    settings = Settings(labs_per_site=3, crops="groundnut, coffee,beans,tomato", train_per_class=20, test_per_class=40)
    made = sites.read_labs(folders, settings, Progress())
    laid = sites.read_labs(scenarios.lay_out(scenarios.Scenario.TWELVE, leaves, tmp_path), Settings(), Progress())
    assert [(lab.name, fingerprint(lab)) for lab in made] == [(lab.name, fingerprint(lab)) for lab in laid]


def test_sampled_labs_take_turns_and_some_always_stay():
    labs, plan = tuple("abcdefghij"), Plan(share=0.3)
    rounds = [sampling.sampled(labs, plan, 2, number) for number in range(1, 101)]
    assert {len(set(asked)) for asked in rounds} == {3}
    assert set().union(*rounds[:4]) == set(labs)
    plan = Plan(dropouts=0.4, rounds=200)
    assert np.mean([len(sampling.dropped(labs, plan, 2, n)) for n in range(1, 201)]) == pytest.approx(4, abs=0.4)
    assert not sampling.dropped(labs, Plan(dropouts=0.9, share=0.5, rounds=2), 2, 1), "each lab has only one turn"
    assert len(sampling.dropped(labs, Plan(dropouts=0.999), 3, 1)) == 7
