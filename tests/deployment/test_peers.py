"""Which peers a lab accepts, through the commands that decide it, and what `join` says of them."""

import json

import pytest
from flwr.app import Message

from fedleaf_client.deployment import join, participation, season
from fedleaf_client.deployment.disclosure import disclosure
from fedleaf_client.deployment.home import Home
from fedleaf_client.deployment.settings import LabSettings
from fedleaf_common import identity
from fedleaf_common.config.recipe import load_recipe
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_common.protocol import messages, wire
from fedleaf_common.protocol.enrolment import LabStatus, RunConfig
from fedleaf_simulations.runtime.in_process import InProcessGrid
from processes import Site
from support import CLASSES, make_lab

KEYS = {lab: identity.public_pem(identity.new_key()) for lab in ("south", "east", "false")}
PEERS = {lab: KEYS[lab] for lab in ("south", "east")}


@pytest.fixture
def home(tmp_path):
    home = Home(tmp_path / "home")
    with home.claim():
        return home


def accepted(home, offered, pin_new=True):
    return list(home.peers.accept(offered, pin_new=pin_new, progress=Progress()))


@pytest.mark.parametrize("name", ["South", "south ", "so-uth", "south.", "sou\u200bth", "\uff53outh"])
def test_a_name_that_reads_like_a_pinned_one_is_not_pinned(home, name):
    assert accepted(home, PEERS | {name: KEYS["false"]}) == list(PEERS)
    assert accepted(home, {name: KEYS["false"]}) == []


def test_after_the_first_trust_no_new_name_is_pinned_without_it(home, fedleaf):
    accepted(home, PEERS)
    assert not fedleaf("client", "trust", home.path, "south", identity.fingerprint(KEYS["south"]))[0]
    assert accepted(home, KEYS) == list(PEERS)
    assert "not accepted" in fedleaf("client", "peers", home.path)[1]
    assert (
        "not the fingerprint" in fedleaf("client", "trust", home.path, "false", identity.fingerprint(KEYS["east"]))[0]
    )
    assert "seen no peer" in fedleaf("client", "trust", home.path, "west", identity.fingerprint(KEYS["east"]))[0]
    assert accepted(home, KEYS) == list(PEERS)
    fedleaf("client", "trust", home.path, "false", identity.fingerprint(KEYS["false"]))
    assert accepted(home, KEYS) == list(KEYS)


def test_a_pinned_key_can_be_verified_while_the_server_offers_others_in_its_name(home, fedleaf):
    accepted(home, PEERS)
    accepted(home, {"south": KEYS["false"], "South": KEYS["false"]})
    assert "of south is" in fedleaf("client", "trust", home.path, "South", identity.fingerprint(KEYS["south"]))[1]
    assert accepted(home, {"south": KEYS["south"], "South": KEYS["false"]}) == ["south"]


def test_with_only_trusted_peers_a_lab_offers_itself_to_none_that_it_has_not_verified(
    home, fedleaf, recipe, tmp_path, monkeypatch
):
    """The connection is replaced by one request to open a sum. Both peers were pinned unverified in an earlier run."""
    briefing = RunConfig(run_id="0" * 32, rounds=1, seed=0, recipe=load_recipe(recipe), continued=False)
    standing = LabStatus(lab="north", briefing=briefing, begun=False, finished=False)

    def open_a_sum(lab, **_):
        current = season.season_for(home.runs, briefing)
        grid = InProcessGrid(
            participation.prepare(home, current, standing, lab.dataset, lab.settings, Progress()), [11]
        )
        request = messages.Open(sum_id="1", keys=KEYS)
        (reply,) = grid.send_and_receive([Message(wire.pack(request), 11, request.message_type)])
        raise FedleafError(f"distrusted: {', '.join(wire.unpack(messages.Offered, reply.content).distrusted)}.")

    monkeypatch.setattr(join._Member, "take_part", open_a_sum)
    monkeypatch.setenv("OMP_WAIT_POLICY", "PASSIVE")
    Site(tmp_path).init("north")
    photos = make_lab(tmp_path / "photos", CLASSES[:2], train=2, test=1)
    command = ["client", "join", tmp_path / "north.invite", "--photos", photos, "--home", home.path]
    accepted(home, PEERS)
    assert "distrusted: east, false, south." in fedleaf(*command, "--only-trusted-peers")[0]
    fedleaf("client", "trust", home.path, "south", identity.fingerprint(KEYS["south"]))
    assert "distrusted: east, false." in fedleaf(*command)[0], "the home remembers the option"
    standing = standing.model_copy(update={"gone": (KEYS["south"],), "begun": True})
    assert "distrusted: east, false." in fedleaf(*command)[0], "a run that has begun keeps its peers and photos"
    standing = standing.model_copy(update={"begun": False})
    assert "distrusted: east, false, south." in fedleaf(*command)[0]
    assert (home.path / "uncounted.json").exists()


def test_peers_pinned_under_format_1_stay_accepted(home):
    (home.path / "peers.json").write_text(json.dumps({"format": 1, "pinned": PEERS, "waiting": {}}))
    assert accepted(home, KEYS, pin_new=False) == list(PEERS)


def test_join_says_what_a_published_class_list_and_false_labs_give_away():
    def said(**settings):
        return " ".join(" ".join(disclosure(LabSettings(**settings), sent_openly=False)).split())

    assert "can look up each name on a published class list" in said()
    assert "class list" not in said(local_heads=True)
    assert "With two false or colluding labs" in said()
    assert "With one false or colluding lab" in said(allow_two_labs=True)
    for fact in ("features", "a given photo was trained on", "guessed crop", "this lab's own figure"):
        assert fact in said() and fact not in said(local_heads=True) + said(epsilon=4)
    for settings in ({}, {"local_heads": True}, {"epsilon": 4}):
        assert "can export the network's model" in said(**settings) and "client leave" in said(**settings)
