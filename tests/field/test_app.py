"""`fedleaf app`: its folder, its runtime, and the app itself in Chromium, with and without a network."""

import gzip
import json
import shutil
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from playwright.sync_api import expect

from browsing import colour_model, next_plant, photograph, press, static_site, table, upload
from fedleaf_client.data.scanning import cache_folder
from fedleaf_client.diagnosis import half_precision
from fedleaf_client.diagnosis.model import Model
from fedleaf_client.diagnosis.web import runtime
from fedleaf_common.progress import Progress


@pytest.fixture(scope="module")
def package():
    """The runtime's package, fetched as a user's first `fedleaf app` fetches it. A test skips without npm."""
    if not shutil.which("npm"):
        pytest.skip("install npm")
    runtime.load_runtime(None, Progress())
    return next(cache_folder().glob("runtime/*.tgz"))


def pieces(app, kind):
    return json.loads((app / "fedleaf-app.json").read_text())["on_device"][kind]


@pytest.mark.slow
def test_from_a_broken_download_to_a_new_model_without_losing_a_record(fedleaf, package, profile, colours, tmp_path):
    app = tmp_path / "site" / "beans"
    assert "A phone downloads" in fedleaf("app", colours, "--out", app)[1]
    assert "MIT License" in (app / "licences.txt").read_text()
    with static_site(app.parent) as site:
        address = f"{site.address}beans/"
        site.answers = lambda path: not path.endswith(pieces(app, "wasm")[5])
        with profile() as browser:
            page = browser.new_page()
            page.goto(address)
            photograph(page, "rust")
            expect(page.locator("#notices")).to_contain_text("The download has stopped")
            site.answers = lambda path: True
            page.evaluate("dispatchEvent(new Event('online'))")
            expect(page.locator(".answer h2")).to_have_text("Leaf rust")
            assert Counter(site.requests)[f"/beans/{pieces(app, 'wasm')[0]}"] == 1
            devtools = browser.new_cdp_session(page)
            assert not devtools.send("Page.getInstallabilityErrors")["installabilityErrors"]

            # The tab closes in the middle of a batch, and the browser opens again with the site down.
            next_plant(page)
            cut = upload("rust") | {"buffer": upload("rust")["buffer"][:-200]}
            photograph(page, cut, *["healthy"] * 12, "no leaf", each=True)
            expect(page.locator("#notices")).to_contain_text("still waiting")
        site.answers = lambda path: False
        with profile() as browser:
            page = browser.new_page()
            page.goto(address)
            expect(page.locator(".answer h2")).to_have_text("Not sure")
            page.goto(f"{address}#plots/")
            expect(page.locator(".figures b")).to_have_text(["15", "13", "2"])

            # A new model, from fedleaf 0.1.0 at that, takes over only once it is whole.
            old = onnx.load(colour_model(tmp_path / "old.onnx", ["scab", "fine", "wilt"], format=1, safeguards=None))
            del old.graph.output[1:]
            onnx.save(old, tmp_path / "old.onnx")
            (app / "CNAME").touch()
            (replaced,) = pieces(app, "model")
            assert not fedleaf("app", tmp_path / "old.onnx", "--out", app)[0]
            assert (app / "CNAME").exists() and not (app / replaced).exists()
            whole = (piece := app / pieces(app, "model")[0]).read_bytes()
            piece.write_bytes(gzip.compress(b"another"))
            site.requests.clear()
            site.answers = lambda path: True
            page.goto(address)
            expect(page.locator("#notices")).to_contain_text("The download is damaged")
            next_plant(page)
            photograph(page, "rust")
            expect(page.locator(".answer h2")).to_have_text("Leaf rust")
            piece.write_bytes(whole)
            page.evaluate("dispatchEvent(new Event('online'))")
            with page.expect_navigation():
                press(page, "Use it now")
            next_plant(page)
            photograph(page, "rust")
            expect(page.locator(".answer h2")).to_have_text("Scab")
            expect(page.locator("#warnings")).to_contain_text("0.1.0")
            answers = [row["answer"] for row in table(page)]
    assert answers == ["Leaf rust", "Not read", *["Healthy"] * 12, "Not sure", "Leaf rust", "Scab"]
    assert not {f"/beans/{path}" for path in pieces(app, "wasm")} & set(site.requests)


@pytest.mark.slow
def test_without_npm_the_runtime_is_a_file_that_is_checked(fedleaf, package, colours, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDLEAF_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", str(tmp_path))
    out = tmp_path / "app"
    assert f"npm pack onnxruntime-web@{runtime.VERSION}" in fedleaf("app", colours, "--out", out)[0]
    (altered := tmp_path / "altered.tgz").write_bytes(package.read_bytes() + b"\0")
    assert "damaged or not onnxruntime-web" in fedleaf("app", colours, "--out", out, "--runtime", altered)[0]
    assert not out.exists()
    assert not fedleaf("app", colours, "--out", out, "--runtime", package)[0]
    assert (tmp_path / "cache" / "runtime" / package.name).exists()


def test_a_foreign_folder_and_a_model_with_preprocessing_are_refused(fedleaf, colours, tmp_path):
    (tmp_path / "notes.txt").touch()
    assert "Give an empty folder" in fedleaf("app", colours, "--out", tmp_path)[0]
    prepared = colour_model(tmp_path / "a.onnx", preparation={"size": 56, "stages": [{"stage": "leaf_crop"}]})
    message = fedleaf("app", prepared, "--out", tmp_path / "app")[0]
    assert "leaf_crop" in message and "fedleaf serve" in message


def with_matrix(path, matrix):
    """The colour model, with its scores from the product of the photo and a matrix."""
    model = onnx.load(colour_model(path))
    graph = model.graph
    graph.initializer.append(numpy_helper.from_array(matrix.astype(np.float32), "matrix"))
    graph.node[2].CopyFrom(onnx.helper.make_node("MatMul", ["flat", "matrix"], ["scores"]))
    graph.node.insert(2, onnx.helper.make_node("Flatten", ["values"], ["flat"]))
    onnx.save(model, path)
    return Model(path)


def test_weights_are_halved_unless_that_changes_the_answers(tmp_path):
    tiny = np.random.default_rng(0).normal(0, 1e-4, (56 * 56 * 3, 3))
    plain = with_matrix(tmp_path / "plain.onnx", tiny)
    assert len(half_precision.halved_if_faithful(plain, Progress())) < 0.55 * plain.path.stat().st_size
    # Here the answer lies in the last digits of large weights.
    delicate = with_matrix(tmp_path / "delicate.onnx", tiny + np.resize([1, -1], (len(tiny), 1)))
    assert half_precision.halved_if_faithful(delicate, Progress()) == delicate.path.read_bytes()
