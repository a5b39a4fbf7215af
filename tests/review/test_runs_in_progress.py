"""A run that has begun keeps the labels that it began with."""

from functools import partial
from types import SimpleNamespace

import pytest

from fedleaf_client.data.dataset import read_dataset
from fedleaf_client.deployment import join, season
from fedleaf_common.config.recipe import load_recipe
from fedleaf_common.config.settings import Plan
from fedleaf_common.progress import Progress
from fedleaf_common.protocol.enrolment import RunConfig
from fedleaf_simulations import sites
from reviewing import decide
from support import run


def test_a_deployed_lab_resumes_with_the_decisions_that_it_began_with(lab, review_of, tmp_path):
    briefing = RunConfig(run_id="0" * 32, recipe=load_recipe("fast"), rounds=2, seed=0, continued=False)

    def joined(*, begun):
        read = partial(read_dataset, lab, Progress())
        names = SimpleNamespace(apply=lambda dataset, *_, **__: dataset)
        member = join._Member(None, None, None, read(), read, None, names, Progress())
        current = season.season_for(tmp_path / "runs", briefing)
        photos = season.photos_for(current, member._dataset_for(current, [], begun=begun), begun=begun)
        season.set_up(current, briefing, Plan(), briefing.recipe, {}, photos, begun=begun)
        return photos.dataset.photos

    review = review_of(lab)
    decide(review, "healthy/wrong.png", "leaf_rust")
    began = joined(begun=False)
    decide(review, "healthy/wrong.png", "healthy", decided=False)
    decide(review, "healthy/0.png", None)
    decide(review, "unlabelled/new.png", "scab")
    assert joined(begun=True) == began
    assert joined(begun=False) != began


@pytest.mark.slow
def test_a_simulation_that_took_unlabelled_for_a_class_resumes(lab, recipe, tmp_path, monkeypatch):
    simulate = partial(run, [lab], tmp_path / "run", recipe, rounds=1, export=False, alone=False)
    with monkeypatch.context() as formerly:
        formerly.setattr(sites, "read_dataset", lambda *given, **_: read_dataset(*given, classes={"unlabelled"}))
        simulate()
    assert "unlabelled" in simulate().labs["lab"].classes
