"""A server and its labs as real processes, through kills, and into a second season."""

import hashlib
import json
import os
import re
import signal
import stat
import sys
from contextlib import chdir, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest

import fedleaf
from fedleaf_client.diagnosis import origin
from fedleaf_client.privacy.ledger import Ledger
from fedleaf_common.classes.class_list import read_class_list
from fedleaf_server.checkpoint import Checkpoint
from processes import Site
from support import CLASSES, MOBILENET, RESNET, cli, command, make_lab, run, small_recipe

pytestmark = pytest.mark.slow

LABS = {"east": CLASSES[:3], "north": CLASSES[1:], "west": CLASSES}
ROUNDS = 5
SOLVED = f"{MOBILENET}.solved"


def digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def listening(pid):
    """The local addresses on which a process listens, as Linux spells them."""
    sockets = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            sockets.add(str(descriptor.readlink()))
    rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()[1:]]
    return [row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    """A solved member beside one whose tail trains, as in the default recipe."""
    path = tmp_path_factory.mktemp("recipe") / "both.toml"
    member = f'[[members]]\nbackbone = "{MOBILENET}"\nsize = 64\n'
    path.write_text(f"{member}solved = true\n{member}")
    return str(path)


@pytest.fixture(scope="module")
def first(tmp_path_factory, recipe):
    """A lab is killed in round 2, the server in round 3, and the SuperLink in round 4."""
    if sys.platform != "linux":
        pytest.skip("reads /proc")
    with Site(tmp_path_factory.mktemp("seasons")).init(*LABS) as site:
        for lab, classes in LABS.items():
            make_lab(site.root / lab, classes, train=12)
        (site.root / "east" / "train" / CLASSES[4]).mkdir()
        agreed = "".join(f"testcrop,{name}\n" for name in CLASSES).replace("golden", "goldan")
        (site.root / "agreed.csv").write_text(f"crop,class\n{agreed}")
        assert "goldan" in cli("server", "classes", site.server.path, site.root / "agreed.csv").stdout
        server = site.start("--rounds", ROUNDS, "--recipe", recipe, "--seed", 7)
        labs = {lab: site.join(lab) for lab in LABS}

        labs["north"].until("Round 2").kill()
        link = site.server.link / "pid"
        seen = SimpleNamespace(
            site=site,
            ports=[listening(pid) for pid in (labs["east"].popen.pid, server.popen.pid, link.read_text())],
            status=json.loads(cli("server", "status", site.server.path, "--json").stdout),
        )
        labs["north"] = site.join("north")
        labs["north"].until("Round 3")
        server.kill()
        server = site.start()
        labs["north"].until("Round 4")
        os.kill(int(link.read_text()), signal.SIGKILL)

        seen.server_output, seen.outputs = server.ends(), {lab: process.ends() for lab, process in labs.items()}
        seen.summary, seen.results = site.status(), {lab: site.results(lab) for lab in LABS}
        seen.log = (site.home("east") / "sent.log").read_text()
        yield seen


@pytest.fixture(scope="module")
def simulated(first, recipe):
    root = first.site.root
    return run([root / lab for lab in LABS], root / "simulated", recipe, rounds=ROUNDS, seed=7)


def test_the_labs_end_with_the_simulations_models_despite_the_kills(first, simulated):
    site = first.site
    for lab in LABS:
        assert digest(site.home(lab) / "runs/001/model.onnx") == digest(site.root / f"simulated/labs/{lab}/model.onnx")
        assert first.results[lab]["labs"][lab]["test"] == simulated.labs[lab].test.model_dump(mode="json")
    assert first.results["east"]["labs"]["east"]["classes"][CLASSES[4]]["source"] == "other_labs"
    assert [(s.number, s.fate, s.left_out) for s in first.summary.rounds] == [
        (n + 1, "kept", {}) for n in range(ROUNDS)
    ]
    assert "resuming after round" in first.server_output
    assert "SuperLink stopped. Starting it again" in first.server_output


def test_the_server_exports_the_simulations_network_model_and_reports_its_gain(first, simulated):
    site = first.site
    out = site.root / "given" / "network.onnx"
    mended = site.root / "mended.csv"
    mended.write_text((site.root / "agreed.csv").read_text().replace("goldan", "golden"))
    site.server.publish(read_class_list(mended))
    site.spawn(command("server", "export", site.server.path, "--crop", "testcrop", "--out", out)).ends()
    assert digest(out) == digest(site.root / "simulated/network/testcrop.onnx")
    model = fedleaf.load(out)
    assert sorted(model.labels) == sorted(CLASSES)
    figures = dict(simulated.network["testcrop"].labs["west"])
    assert fedleaf.evaluate(model, site.root / "west").model_dump(include=set(figures)) == figures
    with chdir(site.home("west")), patch.dict(os.environ, FEDLEAF_CACHE=str(site.root / "no-cache")):
        assert origin.find(model, near=[Path.cwd()]) == site.home("west") / "runs/001"
    assert first.summary.gain == simulated.gain
    assert f"Of {simulated.gain.photos} validation photos at 3 labs" in (site.server.path / "report.html").read_text()


def test_a_lab_listens_nowhere_and_the_link_and_the_status_page_only_on_loopback(first):
    assert first.ports == [[], ["0100007F", "0100007F"], ["0100007F"]]


def test_both_sides_show_the_round_with_the_summed_score_and_a_finished_lab_has_not_left(first):
    assert f"Round {ROUNDS} of {ROUNDS}. Summed validation accuracy after round {ROUNDS - 2}: " in first.outputs["east"]
    assert f"Round {ROUNDS} of {ROUNDS} is done. Summed validation accuracy after round" in first.server_output
    assert "has left" not in first.server_output.partition(f"Round {ROUNDS} of {ROUNDS} is done")[2]


def test_a_near_miss_with_the_agreed_list_is_shown_on_joining_and_in_the_results(first):
    (line,) = first.results["west"]["labs"]["west"]["near_misses"]
    assert '"golden-mosaic" = "goldan-mosaic"' in line
    assert f"Check the names: {line}" in first.outputs["west"]


def test_status_shows_a_running_federation(first):
    assert (first.status["running"], first.status["planned_rounds"]) == (True, ROUNDS)
    assert first.status["round"] >= 1
    assert first.status["labs"]["east"]["present"]
    assert first.status["labs"]["east"]["upload_bytes"] > 1e6
    assert first.summary.complete


def test_a_round_costs_at_most_2_1_bytes_a_weight_each_way(first):
    pins = Checkpoint.load(first.site.server.runs / "001").history.pins.values()
    weights = sum(span.stop - span.start for pin in pins for span in pin.parts.values())
    for lab, results in first.results.items():
        for way in ("upload", "download"):
            assert 2 < results["labs"][lab][f"{way}_bytes_per_round"] / weights <= 2.1


def test_a_lab_is_told_what_it_sends_and_keeps_a_log_of_it(first):
    assert "guessed class names" in first.outputs["east"]
    assert "--local-heads" in first.outputs["east"]
    kinds = {line.split()[2] for line in first.log.splitlines() if line[0].isdigit()}
    assert kinds >= {"enrol", "query.describe", "query.open", "train.round", "query.unmask", "evaluate.finish"}
    assert first.log.count("train.round  the change") >= ROUNDS


def test_a_lab_pins_the_keys_that_its_peers_hold(first):
    listed = cli("client", "peers", first.site.home("east")).stdout
    assert all(lab.fingerprint in listed for lab in first.summary.labs.values())


def test_no_name_path_or_private_key_of_a_lab_reaches_the_server(first):
    site = first.site
    agreed = site.server.path / "classes.json"  # The coordinator's own list.
    stored = b"".join(p.read_bytes() for p in site.server.path.rglob("*") if p.is_file() and p != agreed).lower()
    key = (site.home("east") / "key.pem").read_text().splitlines()[1][-15:]
    for secret in (*CLASSES, "testcrop", "generated-0", "east-home", key):
        assert secret.lower().encode() not in stored + first.log.lower().encode()


def test_secrets_are_readable_by_their_owner_only(first):
    site = first.site
    secrets = ["server/tls/authority.key", "server/tls/server.pem", "server/roster.json", "east.invite"]
    secrets += ["east-home/key.pem", "east-home/masking.json", "east-home", "server"]
    assert {stat.S_IMODE((site.root / name).stat().st_mode) & 0o077 for name in secrets} == {0}


@pytest.fixture(scope="module")
def second(first):
    """West now has a privacy budget, and is killed with the server. South joins late; then east is revoked."""
    site = first.site
    make_lab(site.root / "south", CLASSES[:3], train=10)
    own_recipe = small_recipe(site.root / "own.toml", MOBILENET, RESNET)
    options = {"east": [], "north": [], "west": ["--epsilon", 4]}
    labs = {lab: site.join(lab, "--next-season", *given) for lab, given in options.items()}
    site.invite("south")
    server = site.start("--next-season", "--rounds", 4, "--labs", 3, "--strategy", "fedavgm")
    labs["west"].until("Round 2").kill()
    server.kill()
    server = site.start("--next-season")
    labs["south"] = site.join("south", "--recipe", own_recipe, "--local-heads", "--no-alone")
    server.until("Lab south is here")
    assert cli("server", "revoke", site.server.path, "EAST").returncode == 0
    revoked = labs.pop("east").ends(1)
    labs["west"] = site.join("west")
    outputs = {lab: process.ends() for lab, process in labs.items()}
    server.ends()
    return SimpleNamespace(site=site, revoked=revoked, outputs=outputs, summary=site.status())


def test_the_next_season_starts_from_the_last_backbones(second):
    before, after = (Checkpoint.load(second.site.server.runs / number) for number in ("001", "002"))
    tail = before.history.pins[MOBILENET].parts["tail"]
    assert before.current.offsets[MOBILENET][tail].any()
    assert np.array_equal(before.current.offsets[MOBILENET][tail], after.current.offsets[MOBILENET][tail])
    assert "Too few labs were without a privacy budget" in (second.site.server.path / "report.html").read_text()


def test_a_strategy_chosen_by_name_outlasts_the_servers_restart(second):
    checkpoint = Checkpoint.load(second.site.server.runs / "002")
    assert {summary.strategy.partition("(")[0] for summary in checkpoint.history.rounds} == {"FedAvgM"}
    assert checkpoint.current.strategy_state


def test_a_late_lab_takes_the_place_of_one_revoked_in_mid_run(second):
    assert "revoked" in second.revoked
    summed = [summary.summed[f"projection/{MOBILENET}"] for summary in second.summary.rounds]
    assert (summed[0], summed[-1]) == (["east", "north", "west"], ["north", "south", "west"])
    assert [lab.finished for lab in second.summary.labs.values()] == [False, True, True, True]


def test_the_reports_show_the_work_of_a_revoked_lab_in_both_seasons(second):
    assert second.summary.labs["east"].runs == [1, 2]
    assert second.summary.lineage.model_dump(mode="json") == second.site.results("south")["lineage"]
    for report in (second.site.home("south") / "report.html", second.site.server.path / "report.html"):
        assert f"east ({ROUNDS} rounds)" in report.read_text()


def test_a_backbone_that_one_lab_holds_stays_local_and_both_reports_say_so(second):
    home = second.site.home("south")
    assert fedleaf.load(home / "model.onnx").metadata.backbones == (SOLVED, MOBILENET, RESNET)
    for report in (home / "report.html", second.site.server.path / "report.html"):
        assert re.search(f"stayed local: [^<]*{RESNET}", report.read_text())
    tested = second.site.results("south")["labs"]["south"]["test"]["federated"]
    assert (
        fedleaf.evaluate(fedleaf.load(home / "model.onnx"), second.site.root / "south").confusion == tested["confusion"]
    )


def test_each_private_round_is_paid_for_once_despite_the_kills(second):
    ledger = Ledger(second.site.home("west"), 4, 1e-5)
    assert [entry.what for entry in ledger.entries.values() if "round" in entry.what] == [
        f"round {n}" for n in (1, 2, 3, 4)
    ]
    assert 3.9 < second.site.results("west")["labs"]["west"]["privacy"]["epsilon"] == ledger.spend().epsilon <= 4


def test_a_lab_keeps_its_earlier_model_and_replaces_it_only_with_one_no_worse(second):
    for lab in ("north", "west"):
        home, outcome = second.site.home(lab), second.site.results(lab)["succession"]
        models = [digest(home / "runs" / number / "model.onnx") for number in ("001", "002")]
        assert outcome["photos"] > 0
        assert models[0] != models[1]
        assert digest(home / "model.onnx") == models[outcome["right_now"] >= outcome["right_before"]]


def test_repeating_the_commands_of_a_complete_run_only_mends_a_damaged_model(second):
    site, model = second.site, digest(second.site.home("north") / "model.onnx")
    assert "already complete" in site.start().ends()
    os.truncate(site.home("north") / "model.onnx", 10**6)
    output = site.join("north").ends()
    assert "The last run is complete" in output
    assert "was gone or damaged" in output
    assert (site.status().run, digest(site.home("north") / "model.onnx")) == (2, model)
