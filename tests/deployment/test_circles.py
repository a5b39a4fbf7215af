"""Circles after a lab has gone. Scripted labs count the photos that a real trainer would score."""

from dataclasses import replace

import pytest

import support
from fedleaf_client.build import masker_for
from fedleaf_client.data import split
from fedleaf_client.data.dataset import read_dataset
from fedleaf_client.deployment.peers import Peers
from fedleaf_client.privacy.key import lab_key
from fedleaf_client.privacy.uncounted import uncounted
from fedleaf_client.training.trainer import LocalTrainer
from fedleaf_common import identity
from fedleaf_common.classes import names
from fedleaf_common.config.recipe import Recipe
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_server.deployment import standing, withdrawal
from fedleaf_server.deployment.seasons import StartOptions, choose_run
from processes import Site
from scripted import Scripted, labs_named
from support import MOBILENET, fill


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return split.split(read_dataset(fill(tmp_path_factory.mktemp("lab"), {"healthy": 40, "rust": 40}), Progress()))


@pytest.fixture(scope="module")
def extractor(tmp_path_factory):
    return support.extractor(Recipe(members=[{"backbone": MOBILENET, "size": 64}]), tmp_path_factory.mktemp("cache"))


def federation(root, letters):
    site = Site(root).init()
    for lab in letters:
        token = site.invite(lab).token
        with site.server.roster.edit() as roster:
            roster.enrol(token, identity.public_pem(lab_key(site.home(lab))))
    return site


def season(site, letters, photos, extractor):
    """Run one more, with each lab set up as `join` does. Returns its checkpoint."""
    run = choose_run(site.server.runs, StartOptions(rounds=1, next_season=True))
    labs = labs_named(letters)
    grid = Scripted(run.folder, labs)
    grid.masked = True
    extractor.plan = run.plan
    for name, lab in labs.items():
        peers = Peers(site.home(name))
        peers.part_from(standing.status_of(name, run, site.server.roster.read()).gone, Progress())
        trainer = LocalTrainer(replace(photos, name=name), extractor)
        lab.masker = masker_for(
            trainer,
            run.manifest.briefing.digest,
            home=site.home(name),
            min_labs=3,
            accept=lambda keys, peers=peers: peers.accept(keys, pin_new=True, progress=Progress()),
            gone=peers.read().gone,
        )
        lab.score = lambda offsets, trainer=trainer: (len(trainer.validation or trainer.stand_ins),) * 2
    return grid.coordinate(rounds=1)


@pytest.mark.parametrize(("letters", "side"), [("abcd", "validation"), ("abcdef", "validation"), ("abcd", "train")])
def test_after_a_withdrawal_all_labs_count_again_but_other_photos(tmp_path, photos, extractor, letters, side):
    if side == "train":
        photos = replace(photos, photos=tuple(photos.on("train")))
    each = len(photos.on(side))
    site = federation(tmp_path, letters)
    assert season(site, letters, photos, extractor).history.final_score[1] == each * len(letters)
    withdrawal.withdraw(site.server, "a")
    others = letters[1:]
    after = season(site, others, photos, extractor)
    assert after.history.rounds[0].counted == list(others)
    assert [lab for lab in letters if names.in_sketch(lab, after.current.trained)] == list(others)
    assert each * 2 / 3 <= after.history.final_score[1] / len(others) <= each - 1
    assert season(site, others, photos, extractor).history.final_score == after.history.final_score


def test_a_revocation_frees_the_circle_too(tmp_path, photos, extractor):
    site = federation(tmp_path, "abcd")
    season(site, "abcd", photos, extractor)
    with site.server.roster.edit() as roster:
        roster.revoke("d")
    assert season(site, "abc", photos, extractor).history.rounds[0].counted == list("abc")


def test_a_claim_that_a_peer_has_gone_costs_the_server_that_peer_and_a_strangers_key_changes_nothing(tmp_path):
    key, stranger = (identity.public_pem(identity.new_key()) for _ in range(2))
    peers = Peers(tmp_path)
    assert peers.accept({"south": key}, pin_new=True, progress=Progress())
    peers.part_from([stranger, key], Progress())
    assert peers.read().gone == [key]
    assert not peers.accept({"south": key, "renamed": key}, pin_new=True, progress=Progress())
    with pytest.raises(FedleafError, match="for good"):
        peers.trust("south", identity.fingerprint(key))


def test_the_draw_differs_from_lab_to_lab_and_leaves_a_photo(tmp_path):
    digests = [str(number) for number in range(30)]
    counts = {len(uncounted(tmp_path / str(lab), digests, ["key"])) for lab in range(20)}
    assert len(counts) > 2 and counts <= set(range(1, 11))
    assert uncounted(tmp_path, ["only"], ["key"]) == uncounted(tmp_path, digests, []) == set()
