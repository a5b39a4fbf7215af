"""A lab leaves a real server in the middle of a run. The labs run `join` in threads, around scripted training."""

import threading
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

import scripted
from fedleaf_client import app
from fedleaf_client.deployment import join, participation
from fedleaf_client.deployment.home import Home
from fedleaf_client.deployment.season import RESULTS_FILE
from fedleaf_client.privacy.masking import Masker
from fedleaf_common.progress import Progress
from fedleaf_common.protocol import messages
from fedleaf_common.storage import files
from processes import PATIENCE_S, Site
from support import fill

pytestmark = pytest.mark.slow


@pytest.fixture
def labs(monkeypatch):
    """The labs' means to join. Lab a stays in the first run's round 2 from `stuck` until `go_on`."""
    control = SimpleNamespace(stuck=threading.Event(), go_on=threading.Event())

    def prepare(home, current, standing, dataset, settings, progress):
        def stall(request, arrays):
            if (standing.lab, standing.number, request.number) == ("a", 1, 2):
                control.stuck.set()
                control.go_on.wait(PATIENCE_S)
            return arrays

        briefing = standing.briefing
        lab = scripted.ScriptedLab(standing.lab, alter=stall)
        rules = {"run_id": briefing.digest, "seed": briefing.seed, "basis": "", "min_labs": 3, "accept": dict}
        lab.masker = Masker(home.path, lab=lab.name, **rules)
        lab.results = current.folder / RESULTS_FILE
        return app.client_app(lambda context: lab)

    def finish(lab, request):
        files.write_atomically(lab.results, b"{}")
        return messages.Done()

    def start(site, lab):
        outcome = Future()

        def work():
            places = (site.root / f"{lab}.invite", site.root / "photos", Home(site.home(lab)))
            try:
                outcome.set_result(join.join(*places, {}, Progress(), next_season=False, confirm=None))
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        return outcome

    monkeypatch.setattr(app, "_ANSWERS", scripted.ANSWERS | {messages.Finish: finish})
    monkeypatch.setattr(participation, "prepare", prepare)
    monkeypatch.setattr(participation, "publish", lambda home, current, progress: None)
    control.join = start
    return control


def test_the_server_erases_the_run_at_once_and_the_others_finish_another_by_themselves(tmp_path, labs, fedleaf):
    fill(tmp_path / "photos", {"healthy": 2, "rust": 2})
    with Site(tmp_path).init(*"abcd", "slow") as site:
        server = site.start("--rounds", 2, "--labs", 4)
        joins = {lab: labs.join(site, lab) for lab in "abcd"}
        server.until(labs.stuck.is_set).until(lambda: site.status().labs["a"].activity == "working")
        assert f"Status page: {site.status().page}" in server.output
        for _ in range(2):
            assert "d has withdrawn" in fedleaf("client", "leave", site.home("d"))[1]
        server.until("Serving run 2")
        assert not any((site.server.runs / "001").rglob("*.safetensors"))
        labs.go_on.set()
        assert "has been withdrawn" in str(joins.pop("d").exception(PATIENCE_S))
        assert all(outcome.result(PATIENCE_S) for outcome in joins.values())
        output = server.ends()
        assert "Lab d withdrew" in output and "from pretrained backbones, with seed 1" in output
        assert [(run.number, run.work) for run in site.status().lineage.runs] == [(2, dict.fromkeys("abc", 2))]

        # A lab that was invited before the end, and comes only now, is served when the server is started again.
        server = site.start().until("Invited, and without a model: slow")
        assert labs.join(site, "slow").result(PATIENCE_S)
        server.ends()
        assert site.status().labs["slow"].finished
