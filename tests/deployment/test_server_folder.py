"""The coordinator's commands that need no running server."""

import pytest

from fedleaf_common.errors import FedleafError
from fedleaf_common.protocol.messages import BackboneSpec
from fedleaf_common.reports.page import render_server
from fedleaf_common.results import RoundSummary
from fedleaf_server.checkpoint import Checkpoint
from fedleaf_server.deployment.folder import ServerFolder
from fedleaf_server.deployment.seasons import StartOptions, choose_run, runs_in
from processes import Site


@pytest.mark.parametrize("host", ["", "0.0.0.0", "https://leaves.example.org", "leaves.example.org:8443", "a b"])
def test_a_host_that_labs_cannot_dial_is_refused(tmp_path, host):
    with pytest.raises(FedleafError, match="Labs cannot dial"):
        ServerFolder(tmp_path / "server").create(host, 8443)
    assert not (tmp_path / "server").exists()


def test_neither_init_nor_renew_replaces_the_authority_that_labs_pinned(tmp_path):
    server = ServerFolder(tmp_path)
    server.create("Leaves.Example.org", 8443)
    authority, certificate = server.certificates.authority.read_text(), server.certificates.server.read_text()
    server.create("leaves.example.org", 8443)
    with pytest.raises(FedleafError, match="already holds the server"):
        server.create("::1", 8443)
    server.renew("::1")
    assert (server.site.address, server.certificates.authority.read_text()) == ("[::1]:8443", authority)
    assert server.certificates.server.read_text() != certificate


def test_an_invite_overwrites_no_other_file_and_the_server_keeps_no_token(tmp_path):
    site = Site(tmp_path).init()
    token = site.invite("north").token
    assert token not in (site.server.path / "roster.json").read_text()
    for lab, name, problem in [("south", "north.invite", "already exists"), ("North", "x", "already a lab north")]:
        with pytest.raises(FedleafError, match=problem):
            site.server.invite(lab, tmp_path / name, 1)
    assert list(site.status().labs) == ["north"]


def test_a_labs_name_stays_text(tmp_path):
    site = Site(tmp_path).init()
    site.server.invite("../<script>Ngaoundéré", tmp_path / "invite", 1)
    assert "../&lt;script&gt;Ngaoundéré" in render_server(site.status())
    with pytest.raises(FedleafError, match="no name for a lab"):
        site.server.invite("red\x1b[31m", tmp_path / "other", 1)


def test_a_run_takes_new_settings_only_until_it_has_a_round(tmp_path):
    first = choose_run(tmp_path, StartOptions(rounds=9))
    changed = choose_run(tmp_path, StartOptions(rounds=5, deadline=60))
    assert (changed.number, changed.plan.rounds) == (1, 5)
    assert changed.manifest.briefing.run_id != first.manifest.briefing.run_id
    state = Checkpoint.load(changed.folder)
    state.history.rounds.append(RoundSummary(number=1, left_out={}, server_steps={}, validation=(0, 0), fate="lost"))
    state.save(changed.folder)
    assert choose_run(tmp_path, StartOptions(next_season=True)) == changed
    with pytest.raises(FedleafError, match=r"has --rounds 5.*--start-over"):
        choose_run(tmp_path, StartOptions(rounds=9))
    fresh = choose_run(tmp_path, StartOptions(start_over=True))
    assert (fresh.number, fresh.plan.seed, fresh.manifest.rules.deadline) == (2, 1, 60)
    assert choose_run(tmp_path, StartOptions(start_over=True)) == fresh
    assert len(changed.history.rounds) == 1


def test_a_run_keeps_its_strategy_and_a_new_strategy_keeps_no_old_options(tmp_path):
    first = choose_run(tmp_path, StartOptions(strategy="FedAdam", strategy_options=["eta=0.02"]))
    trained(first, rounds=[RoundSummary(number=1, left_out={}, server_steps={}, validation=(0, 0), fate="lost")])
    resumed = choose_run(tmp_path, StartOptions()).plan
    assert (resumed.strategy, resumed.strategy_options) == ("fedadam", {"eta": 0.02})
    for other in (StartOptions(strategy="default"), StartOptions(strategy_options=["eta=0.5"])):
        with pytest.raises(FedleafError, match=r"has --strategy fedadam --strategy-option eta=0\.02"):
            choose_run(tmp_path, other)
    assert choose_run(tmp_path, StartOptions(strategy="fedavgm", start_over=True)).plan.strategy_options == {}


def test_a_server_refuses_a_strategy_that_needs_each_update(tmp_path):
    with pytest.raises(FedleafError, match="Krum needs each lab's update"):
        choose_run(tmp_path, StartOptions(strategy="krum"))
    assert runs_in(tmp_path) == []


def trained(run, **history):
    state = Checkpoint.load(run.folder)
    state.pin(
        "backbone", BackboneSpec(pretrained_sha256="0" * 64, tail_stages=1, size=64, shapes={"projection.bias": (2,)})
    )
    state.current.offsets["backbone"][:] = run.number
    Checkpoint(state.history.model_copy(update={"reviewed": True, **history}), state.current).save(run.folder)


def test_a_complete_run_cannot_be_started_over(tmp_path):
    trained(choose_run(tmp_path, StartOptions()), ended=True)
    with pytest.raises(FedleafError, match=r"Run 1 is complete.*--next-season"):
        choose_run(tmp_path, StartOptions(start_over=True))
    assert len(runs_in(tmp_path)) == 1


def test_starting_over_keeps_nothing_of_the_run_given_up(tmp_path):
    trained(choose_run(tmp_path, StartOptions()))
    second = choose_run(tmp_path, StartOptions(start_over=True))
    assert (Checkpoint.load(second.folder).current.offsets, second.manifest.briefing.continued) == ({}, False)
    trained(second, ended=True)
    trained(choose_run(tmp_path, StartOptions(next_season=True)))
    fourth = choose_run(tmp_path, StartOptions(start_over=True))
    assert Checkpoint.load(fourth.folder).current.offsets["backbone"].tolist() == [2, 2]


def test_a_run_that_was_started_over_and_learned_nothing_can_be_started_over_again(tmp_path):
    choose_run(tmp_path, StartOptions(rounds=1))
    lost = RoundSummary(number=1, left_out={}, server_steps={}, validation=(0, 0), fate="lost")
    trained(choose_run(tmp_path, StartOptions(start_over=True)), rounds=[lost], reviewed=False)
    assert choose_run(tmp_path, StartOptions(start_over=True)).number == 3
