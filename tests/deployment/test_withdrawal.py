"""Withdrawing a lab from a server's folder. Scripted labs train its runs."""

import json
import shutil
from contextlib import suppress

import numpy as np
import pytest

from fedleaf.commands import consent
from fedleaf_client.privacy.masking import Masker
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_common.protocol.enrolment import Refusal, RefusedError
from fedleaf_common.reports import server_wording
from fedleaf_common.storage import files
from fedleaf_server.checkpoint import Checkpoint
from fedleaf_server.deployment import service, summary, withdrawal
from fedleaf_server.deployment.handover import handover_for
from fedleaf_server.deployment.seasons import StartOptions, choose_run, runs_in
from processes import Site
from scripted import CHANGE, KilledError, Scripted, labs_named


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path).init()
    for lab in "abcd":
        enrol(site, lab, f"key of {lab}")
    return site


def enrol(site, lab, key):
    token = site.invite(lab).token
    with site.server.roster.edit() as roster:
        roster.enrol(token, key)


def season(site, letters, **options):
    run = choose_run(site.server.runs, StartOptions(rounds=2, next_season=True, **options))
    Scripted(run.folder, labs_named(letters)).coordinate()
    return run


def offsets(run):
    return Checkpoint.load(run.folder).current.offsets["net"]


def with_weights(site):
    """The numbers of the run folders that hold any array."""
    return sorted({int(path.relative_to(site.server.runs).parts[0]) for path in site.server.runs.rglob("*.safet*")})


def masked(site, run, labs, seed=None, **script):
    """A masked run whose labs keep their homes from run to run, as deployed ones do."""
    grid = Scripted(run.folder, labs, **script)
    grid.masked = True
    for name, lab in labs.items():
        rules = {"run_id": run.manifest.briefing.digest, "basis": "", "min_labs": 3, "accept": dict}
        lab.masker = Masker(site.home(name), lab=name, seed=run.plan.seed if seed is None else seed, **rules)
    return grid


def test_the_runs_that_descend_from_a_labs_work_are_erased_and_the_next_starts_before_them(site, fedleaf):
    first, _, third = (season(site, letters) for letters in ("abc", "abcd", "abc"))
    summary.publish(site.server)
    assert server_wording.work("d", site.status()) == "2 rounds of run 2"
    error, said = fedleaf("server", "withdraw", site.server.path, "D")
    assert not error
    assert "runs 2, 3 held its work" in said and "from the backbones of run 1" in said and "cannot be recalled" in said
    assert with_weights(site) == [1]
    assert len(third.history.rounds) == 2
    assert "runs 2, 3 held its work, and are deleted" in (site.server.path / "report.html").read_text()
    assert (site.status().labs["d"].state, server_wording.work("d", site.status())) == ("withdrawn", "deleted")
    assert handover_for(site.server, "e").number == 1

    fourth = choose_run(site.server.runs, StartOptions())
    assert np.array_equal(offsets(fourth), offsets(first))
    assert [(run.number, list(run.work)) for run in fourth.ancestry.runs] == [(1, ["a", "b", "c"])]
    assert third.manifest.briefing.run_id in fourth.announcement.erased


def test_after_a_founding_lab_withdraws_the_run_equals_one_that_it_was_never_in(site, tmp_path):
    labs = labs_named("abcd")
    labs["d"].change = np.roll(CHANGE, 1)
    Scripted(choose_run(site.server.runs, StartOptions(rounds=2)).folder, labs).coordinate()
    withdrawal.withdraw(site.server, "d")
    assert (with_weights(site), handover_for(site.server, "e")) == ([], None)
    after = Checkpoint.load(season(site, "abc").folder).current
    never = Scripted(tmp_path / "never", labs_named("abc")).coordinate().current
    np.testing.assert_equal((after.offsets, after.trained), (never.offsets, never.trained))


def test_a_revoked_lab_shows_its_work_and_can_still_be_withdrawn(site, fedleaf):
    season(site, "abcd")
    assert "server withdraw" in fedleaf("server", "revoke", site.server.path, "d")[1]
    season(site, "abc")
    assert "2 rounds of run 1" in fedleaf("server", "status", site.server.path)[1]
    assert withdrawal.withdraw(site.server, "d").erased == (1, 2)


def test_a_lab_that_was_only_in_undone_rounds_costs_no_run(site):
    run = choose_run(site.server.runs, StartOptions(rounds=4))
    labs = labs_named("abcd", score=lambda sent: (0, 100) if sent and sent["net"][1] else (90, 100))
    labs["d"].change = np.roll(CHANGE, 1)
    state = Scripted(run.folder, labs, away=lambda lab, number: lab == "d" and number != 2).coordinate(rounds=4)
    assert [summary.fate for summary in state.history.rounds] == ["kept", "undone", "undone", "kept"]
    assert site.status().labs["d"].rounds == 1
    assert withdrawal.withdraw(site.server, "d").erased == ()
    assert offsets(run)[0] != 0 == offsets(run)[1]


def test_a_stored_sum_with_the_labs_update_is_deleted_and_never_asked_for_again(site):
    def killed_while_unmasking(lab, step, number):
        if step == "unmask":
            raise KilledError

    run = choose_run(site.server.runs, StartOptions(rounds=2))
    with pytest.raises(KilledError):
        masked(site, run, labs_named("abcd"), fault=killed_while_unmasking).coordinate()
    assert any(run.folder.glob("sums/*"))
    assert withdrawal.withdraw(site.server, "d").erased == ()
    assert not any(run.folder.glob("sums/*"))
    history = masked(site, run, labs_named("abc")).coordinate().history
    assert ([summary.fate for summary in history.rounds], list(history.work)) == (["lost", "kept"], ["a", "b", "c"])


def test_the_rerun_has_a_seed_that_labs_accept_and_labs_that_count_the_same_photos_give_no_counts(site):
    erased = choose_run(site.server.runs, StartOptions(rounds=1, seed=7))
    assert masked(site, erased, labs_named("abcd")).coordinate(rounds=1).history.rounds[0].counted == list("abcd")
    withdrawal.withdraw(site.server, "d")
    rerun = choose_run(site.server.runs, StartOptions(seed=7))
    assert rerun.plan.seed == 8
    with pytest.raises(FedleafError, match="nothing was learned"):
        masked(site, rerun, labs_named("abc"), seed=7).coordinate(rounds=1)
    assert "already given this answer" in rerun.history.rounds[0].left_out["a"]
    Checkpoint().save(rerun.folder)
    (first,) = masked(site, rerun, labs_named("abc")).coordinate(rounds=1).history.rounds
    assert (first.fate, first.counted) == ("kept", [])
    assert choose_run(site.server.runs, StartOptions(seed=7)) == rerun, "the same command resumes"


def test_a_crash_at_any_write_loses_no_part_of_a_withdrawal(site, tmp_path, monkeypatch):
    for letters in ("abc", "abcd", "abc"):
        last = season(site, letters)
    shutil.copy(last.folder / "checkpoint.safetensors", last.folder / ".checkpoint.safetensors.partial")
    Checkpoint.load(last.folder).save(site.server.runs / "004")  # A run that was cut off before its manifest.
    sync = files._sync_folder
    for fatal in range(1, 100):
        crashed = Site(shutil.copytree(site.server.path, tmp_path / str(fatal) / "server").parent)
        writes = iter(range(1, 100))

        def crash(folder, fatal=fatal, writes=writes):
            if next(writes) == fatal:
                raise KilledError

        monkeypatch.setattr(files, "_sync_folder", crash)
        with suppress(KilledError):
            withdrawal.withdraw(crashed.server, "d")
        monkeypatch.setattr(files, "_sync_folder", sync)
        if not crashed.server.roster.read().unsettled:
            break
        assert handover_for(crashed.server, "e") is None
        assert "withdraw` again" in server_wording.next_steps(crashed.status())[0]
        (done,) = withdrawal.settle(crashed.server)
        assert (done.erased, with_weights(crashed)) == ((2, 3), [1])
    assert 5 < fatal < 99


def test_start_finishes_a_withdrawal_before_it_chooses_a_run(site, monkeypatch):
    season(site, "abcd")
    with site.server.roster.edit() as roster:
        roster.withdraw("d", by="lab")

    def stop(folder, options):
        raise KilledError

    monkeypatch.setattr(service, "choose_run", stop)
    with pytest.raises(KilledError):
        service.start(site.server, StartOptions(next_season=True), None, Progress())
    assert with_weights(site) == []


def as_released(site):
    """Make the manifests those of 0.2.0 and 0.3.0, which had no ancestry."""
    for path in site.server.runs.glob("*/run.json"):
        manifest = json.loads(path.read_text())
        del manifest["ancestry"]
        path.write_text(json.dumps(manifest | {"format": 2}))


def test_the_lineage_of_released_folders_is_worked_out_and_passes_over_a_run_given_up(site):
    season(site, "abc")
    given_up = choose_run(site.server.runs, StartOptions(next_season=True))
    with pytest.raises(FedleafError):
        Scripted(given_up.folder, labs_named("abcd"), away=lambda lab, number: number == 2).coordinate()
    season(site, "abc", start_over=True)
    stored = [run.lineage for run in runs_in(site.server.runs)]
    as_released(site)
    assert [run.lineage for run in runs_in(site.server.runs)] == stored
    assert (withdrawal.withdraw(site.server, "d").erased, with_weights(site)) == ((2,), [1, 3])
    assert choose_run(site.server.runs, StartOptions()).number == 3


def test_weights_of_unknown_descent_count_as_holding_any_labs_work(site):
    first = season(site, "abcd")
    season(site, "abc")
    as_released(site)
    shutil.rmtree(first.folder)
    assert not site.status().lineage.whole
    assert withdrawal.withdraw(site.server, "d").erased == (2,)


def test_a_lab_that_is_invited_again_starts_afresh_and_can_withdraw_again(site):
    season(site, "abcd")
    done = withdrawal.withdraw(site.server, "d")
    assert withdrawal.withdraw(site.server, "d") == done
    with pytest.raises(RefusedError, match=Refusal.WITHDRAWN):
        site.server.roster.read().lab_with("key of d")
    season(site, "abc")
    enrol(site, "d", "new key of d")
    season(site, "abcd")
    assert (withdrawal.settle(site.server), with_weights(site)) == ([], [2, 3])
    assert (site.status().labs["d"].state, site.status().labs["d"].runs) == ("enrolled", [3])
    assert (withdrawal.withdraw(site.server, "d").erased, with_weights(site)) == ((3,), [2])


def test_nothing_changes_for_an_unknown_lab_or_a_user_who_says_no(site, fedleaf, monkeypatch):
    season(site, "abcd")
    assert "There is no lab e" in fedleaf("server", "withdraw", site.server.path, "e")[0]
    monkeypatch.setattr(consent, "can_ask", lambda: True)
    monkeypatch.setattr(consent, "confirm", lambda question: False)
    assert "Nothing was changed" in fedleaf("server", "withdraw", site.server.path, "d")[0]
    assert (with_weights(site), site.status().labs["d"].state) == ([1], "enrolled")
    assert not fedleaf("server", "withdraw", site.server.path, "d", "--yes")[0]
    assert with_weights(site) == []
