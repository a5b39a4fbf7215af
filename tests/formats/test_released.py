"""Whole runs, homes and server folders as 0.1.0 to 0.3.0 left them. make_released.py made the archives."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

import fedleaf as api
from fedleaf_client.deployment.home import Home
from fedleaf_common.protocol.enrolment import Invite
from fedleaf_common.reports.page import render
from fedleaf_common.results import LabOutcome, Results
from fedleaf_common.storage import files
from fedleaf_server.checkpoint import Checkpoint
from fedleaf_simulations.run_folder import Manifest
from formats.comparing import holds, read_json
from formats.make_released import BACKBONE, LAB_OPTIONS, LABS, ROUNDS, STOPPED_AFTER, draw_photos
from processes import Site, free_port
from support import run


@pytest.fixture(params=["0.1.0", "0.2.0", "0.3.0"])
def release(request, tmp_path, monkeypatch):
    """Work in a folder with that release's files, and the photos that they were made from."""
    with tarfile.open(Path(__file__).with_name(f"{request.param}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    draw_photos(tmp_path / "photos")
    monkeypatch.chdir(tmp_path)
    return tmp_path


with_a_server = pytest.mark.parametrize("release", ["0.2.0", "0.3.0"], indirect=True)


def simulate(out, **options):
    photos = [Path("photos", lab) for lab in LABS]
    return run(photos, Path(out), "recipe.toml", weights=Path("weights"), **{"rounds": ROUNDS} | options)


def offsets(folder):
    return Checkpoint.load(Path(folder)).current.offsets[BACKBONE]


def require_resumed(folder, stopped, finished):
    """Check that the rounds of `stopped` were kept, and that the rest led to about the weights of `finished`."""
    rounds = Checkpoint.load(folder).history.rounds
    assert len(stopped.history.rounds) == STOPPED_AFTER
    assert rounds[:STOPPED_AFTER] == stopped.history.rounds
    assert [(summary.fate, summary.left_out) for summary in rounds] == [("kept", {})] * ROUNDS
    way_left = np.linalg.norm(offsets(finished) - stopped.current.offsets[BACKBONE])
    assert np.linalg.norm(offsets(finished) - offsets(folder)) < 0.6 * way_left


@pytest.mark.parametrize(
    ("name", "kind"), [("run.json", Manifest), ("results.json", Results), ("labs/north/outcome.json", LabOutcome)]
)
def test_a_runs_records_open_whole(release, name, kind):
    path = Path("finished", name)
    assert holds(files.load(kind, path).model_dump(mode="json"), read_json(path))


def test_a_model_gives_the_answers_that_it_gave_then(release):
    model = api.load("finished/labs/north/model.onnx")
    answers = read_json("answers.json")
    assert len(answers) == 15
    for answer in answers:
        prediction = model.predict(answer["photo"])
        assert prediction.label == answer["label"] == "rust"
        assert prediction.probabilities == pytest.approx(answer["probabilities"], abs=1e-3)


def test_evaluate_knows_the_photos_that_a_model_trained_on(release):
    sides = [photo["side"] for photo in read_json("finished/labs/north/photos.json")["photos"]]
    measured = api.evaluate(api.load("finished/labs/north/model.onnx"), "photos/north")
    unseen = (
        ("test",)
        if read_json("finished/results.json")["labs"]["north"]["trained_on_validation"]
        else ("test", "validation")
    )
    assert (measured.training_known, measured.photos, measured.accuracy) == (True, sum(map(sides.count, unseen)), 1)


@pytest.mark.slow
def test_a_finished_run_keeps_its_results_and_models_when_repeated(release):
    stored = read_json("finished/results.json")
    models = {path: path.read_bytes() for path in Path("finished").glob("labs/*/model.onnx")}
    repeated = simulate("finished").model_dump(mode="json")
    for lab in LABS:  # The server may greet the labs once more, and counts those bytes too.
        for total in ("upload_bytes", "download_bytes"):
            assert 0 <= repeated["labs"][lab][total] - stored["labs"][lab].pop(total) < 2000
    assert holds(repeated, stored)
    assert [path.read_bytes() == content for path, content in models.items()] == [True, True]


@pytest.mark.slow
def test_a_stopped_run_resumes_with_its_split(release):
    stopped = Checkpoint.load(Path("stopped/server"))
    results = simulate("stopped")
    require_resumed(Path("stopped/server"), stopped, "finished/server")
    for lab in LABS:
        assert holds(read_json(f"stopped/labs/{lab}/photos.json"), read_json(f"finished/labs/{lab}/photos.json"))
        assert results.labs[lab].test.federated.accuracy == 1
        assert api.evaluate(api.load(f"stopped/labs/{lab}/model.onnx"), f"photos/{lab}").accuracy == 1


@pytest.mark.slow
def test_a_finished_run_starts_the_next_season(release):
    before = files.load(Results, Path("finished/results.json")).labs["north"].curves["federated"]
    results = simulate("next", start_from=Path("finished"), rounds=1, alone=False, export=False)
    assert results.continued
    runs = [(run.number, run.folder, run.work) for run in results.lineage.runs]
    assert runs == [(1, "finished", dict.fromkeys(LABS, ROUNDS)), (2, None, dict.fromkeys(LABS, 1))]
    assert results.lineage.whole
    assert "Run 1 (finished):</b>\nnorth (4 rounds), south (4 rounds)." in render(results)
    assert results.labs["north"].curves["federated"][1].loss < 0.9 * before[1].loss


@with_a_server
def test_a_servers_folder_its_invites_and_the_homes_open_whole(release, fedleaf):
    site = Site(release / "finished-site")
    status = json.loads(fedleaf("server", "status", site.server.path, "--json")[1])
    assert (status["complete"], len(status["rounds"])) == (True, ROUNDS)
    states = {lab: known["state"] for lab, known in status["labs"].items()}
    assert states == {"late": "invited", "north": "enrolled", "south": "enrolled"}
    for lab, peer in (LABS, reversed(LABS)):
        home = site.home(lab)
        for kind, path in ((Invite, site.root / f"{lab}.invite"), (Results, home / "results.json")):
            assert holds(files.load(kind, path).model_dump(mode="json"), read_json(path))
        assert Home.open(home).membership.lab == lab
        assert status["labs"][peer]["fingerprint"] in fedleaf("client", "peers", home)[1]
        measured = api.evaluate(api.load(home / "model.onnx"), f"photos/{lab}")
        assert (measured.training_known, measured.accuracy) == (True, 1)


@pytest.mark.slow
@with_a_server
def test_a_stopped_deployment_resumes(release):
    with Site(release / "stopped-site") as site:
        stopped = Checkpoint.load(site.server.runs / "001")
        port = free_port()
        for path in (site.server.path / "server.json", *site.root.glob("*.invite")):
            path.write_text(json.dumps(read_json(path) | {"port": port}))
        server = site.start()
        labs = [site.join(lab, *LAB_OPTIONS, photos=release / "photos" / lab) for lab in LABS]
        for lab in labs:
            assert "now pinned" not in lab.ends()
        assert f"resuming after round {STOPPED_AFTER}" in server.ends()
    require_resumed(site.server.runs / "001", stopped, "finished-site/server/runs/001")
    for lab in LABS:
        assert api.evaluate(api.load(site.home(lab) / "model.onnx"), f"photos/{lab}").accuracy == 1
