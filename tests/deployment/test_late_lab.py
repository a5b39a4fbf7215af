"""A lab that is invited after the end, to a server's folder as 0.2.0 left it. No server runs."""

import json
import tarfile
from pathlib import Path

import pytest

import fedleaf as api
from fedleaf_client.deployment import join, leaving, participation, promotion, season
from fedleaf_client.deployment.home import Home
from fedleaf_common.progress import Progress
from fedleaf_common.protocol.enrolment import Announcement
from fedleaf_server.deployment import standing
from fedleaf_server.deployment.seasons import StartOptions, choose_run
from formats import make_released
from processes import Site, free_port


@pytest.fixture
def site(tmp_path, monkeypatch):
    with tarfile.open(Path(make_released.__file__).with_name("0.2.0.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    make_released.draw_photos(tmp_path / "photos")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_WAIT_POLICY", "PASSIVE")
    monkeypatch.setattr(join, "_LOOK_FOR_NEWS_S", 0)
    monkeypatch.setattr(leaving, "_PATIENCE_S", 0)
    site = Site(tmp_path / "finished-site")
    site.server.renew(port=free_port())
    return site


def invite(fedleaf, site, *options):
    return fedleaf("server", "invite", site.server.path, "late", "--out", site.root / "late.invite", *options)[1]


def join_late(fedleaf, site, *options):
    places = ("--photos", "photos/north", "--home", site.home("late"))
    return fedleaf("client", "join", site.root / "late.invite", *places, *make_released.LAB_OPTIONS, *options)


@pytest.mark.slow
def test_the_invite_carries_the_model_and_the_lab_makes_it_without_a_server(site, fedleaf):
    assert "late: without this run's model. Write a new invite" in fedleaf("server", "status", site.server.path)[1]
    Path("agreed.csv").write_text("healthy\nrust\nblight\n")
    fedleaf("server", "classes", site.server.path, "agreed.csv")
    assert "carries the model of run 1" in invite(fedleaf, site)
    assert not join_late(fedleaf, site, "--all-classes")[0]
    results = site.results("late")
    late = results["labs"]["late"]
    assert (late["choice"]["exported"], late["local"], late["classes"]["blight"]["train"]) == ("federated", [], 0)
    assert results["lineage"]["runs"] == [{"number": 1, "work": {"north": 4, "south": 4}, "folder": None}]
    assert api.evaluate(api.load(site.home("late") / "model.onnx"), "photos/south").accuracy == 1
    assert not (site.home("late") / "sent.log").exists()
    assert not join_late(fedleaf, site)[0]
    assert "invited, with the model" in fedleaf("server", "status", site.server.path)[1]
    assert not standing.unserved(choose_run(site.server.runs, StartOptions()), site.server.roster.read())


def test_an_enrolled_lab_without_the_model_gets_it_by_a_new_invite_or_from_the_server(site, fedleaf):
    token = site.invite("late").token
    with site.server.roster.edit() as roster:
        roster.enrol(token, "its key")
    assert not site.status().labs["late"].finished
    invite(fedleaf, site)
    assert site.status().labs["late"].finished
    assert standing.unserved(choose_run(site.server.runs, StartOptions()), site.server.roster.read()) == {"late"}


def test_an_expired_or_damaged_invite_gives_no_model(site, fedleaf):
    invite(fedleaf, site, "--days", "1e-9")
    assert "has expired" in join_late(fedleaf, site)[0]
    invite(fedleaf, site)
    stored = json.loads((site.root / "late.invite").read_text())
    stored["handover"]["delivery"]["arrays"] = stored["handover"]["delivery"]["arrays"][:400]
    (site.root / "late.invite").write_text(json.dumps(stored))
    assert "Ask the coordinator for the invite again" in join_late(fedleaf, site)[0]
    assert not (site.home("late") / "model.onnx").exists()


def test_an_invite_carries_no_model_during_a_run_or_after_its_withdrawal(site, fedleaf):
    choose_run(site.server.runs, StartOptions(next_season=True))
    assert "carries the model" not in invite(fedleaf, site)
    assert "runs 1, 2 held its work" in fedleaf("server", "withdraw", site.server.path, "north")[1]
    assert "carries the model" not in invite(fedleaf, site)
    assert not any(site.server.path.rglob("*.safetensors"))


def test_a_current_model_with_withdrawn_work_is_replaced_without_a_comparison(site, monkeypatch, capsys):
    home = Home(site.home("north"))
    (old,) = season.seasons_in(home.runs)
    monkeypatch.setattr(promotion, "compare", lambda *_: "compared")

    def succession(*erased):
        run = Announcement(briefing=old.manifest.briefing, erased=erased)
        return participation._succession(home, season.Season(home.runs / "002", None), run, None, Progress())

    assert (succession("0" * 32), succession(old.manifest.briefing.run_id)) == ("compared", None)
    assert str(old.folder) in capsys.readouterr().err


def test_leaving_while_the_server_is_off_says_that_it_has_not_happened_and_what_to_do(site, fedleaf):
    assert "Add --invite" in fedleaf("client", "leave", site.home("north"))[0]
    assert "home of north" in fedleaf("client", "leave", site.home("north"), "--invite", site.root / "south.invite")[0]
    site.invite("north")
    error, _ = fedleaf("client", "leave", site.home("north"), "--invite", site.root / "north.invite")
    assert "has not withdrawn yet" in error and "`fedleaf server withdraw` for north" in error
