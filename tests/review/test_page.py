"""The review page in headless Chromium, and its guards."""

import socket
import threading
from contextlib import contextmanager

import httpx
import pytest
import uvicorn
from playwright.sync_api import expect, sync_playwright

from browsing import PHONE, QUIET, colour_model, press
from fedleaf_client.data.labels.decision_file import NAME
from fedleaf_client.review import cards
from fedleaf_client.review.answers import answers_of
from fedleaf_client.review.web import HOST, web_app
from fedleaf_common.progress import Progress
from reading import counts
from reviewing import BLOTCH, paint


@contextmanager
def served(review):
    """The address of a review's page, until the block ends."""
    server = uvicorn.Server(uvicorn.Config(web_app(review), log_level="error", ws="none"))
    with socket.create_server((HOST, 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield f"http://{HOST}:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def browser(chromium):
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


def settled(page):
    expect(page.locator("body")).to_have_attribute("aria-busy", "false")
    return page


def opened(browser, address, **options):
    page = browser.new_page(**options)
    page.goto(address)
    return settled(page)


def key(page, name):
    page.keyboard.press(name)
    settled(page)


def show(page, queue):
    page.click(f"#open-{queue}")
    settled(page)


@pytest.mark.slow
def test_each_key_is_a_saved_decision_that_can_be_undone_also_after_a_reload(lab, review_of, browser):
    before = counts(lab)
    with served(review_of(lab)) as address:
        page = opened(browser, address)
        expect(page.locator("#path")).to_have_text("healthy/wrong.png")
        expect(page.locator("#examples h3")).to_have_text(["Most alike in leaf rust", "Most alike in healthy"])
        expect(page.locator("#photo")).to_have_js_property("naturalWidth", 24)
        expect(page.locator("#classes span").first).to_have_text(BLOTCH)
        changes = {"y": {"train/leaf_rust": 13}, "1": {f"train/{BLOTCH}": 13}, "x": {}, "k": {"train/healthy": 13}}
        for name, change in changes.items():
            key(page, name)
            assert counts(lab) == before | {"train/healthy": 12} | change
            key(page, "Control+z")
            assert "wrong" not in (lab / NAME).read_text("utf-8")
        key(page, "y")
        page.reload()
        show(settled(page), "decided")
        expect(page.locator("#opinion")).to_have_text("Decided: healthy changed to leaf rust.")
        key(page, "t")
        assert counts(lab) == before


@pytest.mark.slow
def test_a_phone_labels_batch_after_batch_and_adds_a_class(lab, review_of, browser, monkeypatch):
    monkeypatch.setattr(cards, "BATCH", 2)
    for number in range(3):
        paint(lab / f"loose {number}.png", "rust")
    with served(review_of(lab)) as address:
        page = opened(browser, address, viewport=PHONE)
        show(page, "unlabelled")
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
        expect(page.locator("#choices")).to_be_in_viewport(ratio=1)
        for _ in range(3):
            press(page, "It is leaf rust")
            settled(page)
        page.click("summary")
        page.type("#new-name", "yellow rust 1")
        key(page, "Enter")
        expect(page.locator("#empty")).to_contain_text("No photo is left without a label")
    assert counts(lab).items() >= {"train/leaf_rust": 15, "train/yellow rust 1": 1}.items()


@pytest.mark.slow
def test_a_second_tab_and_a_stopped_server_lose_nothing_silently(lab, review_of, browser, tmp_path):
    review = review_of(lab)
    model = colour_model(tmp_path / "model.onnx", labels=("leaf_rust", "healthy", BLOTCH))
    review.answers = answers_of(model, lab, review.collection, review.book.classes, Progress())
    with served(review) as address:
        first, second = (opened(browser, address) for _ in range(2))
        expect(first.locator("#lead")).to_contain_text("flatters it")
        expect(first.locator("#opinion")).to_contain_text("The run's model answered leaf rust")
        key(first, "y")
        key(second, "x")
        expect(second.locator("#problem")).to_contain_text("Not saved. This photo was decided elsewhere")
        expect(second.locator("#title")).to_have_text("Labelled leaf rust")
    key(first, "u")
    expect(first.locator("#problem")).to_contain_text("Not saved. fedleaf review does not answer")
    expect(first.locator("#undo")).to_be_enabled()
    assert counts(lab)["train/leaf_rust"] == 13


def test_only_the_page_itself_can_see_photos_or_decide(lab, review_of):
    with served(review_of(lab)) as address, httpx.Client(base_url=address, trust_env=False, timeout=60) as client:
        card = client.post("/api/cards", json={"queue": "suspects"}).json()["cards"][0]
        decision = {"id": card["id"], "wanted": [None, True], "seen": card["standing"]}
        assert client.post("/api/decide", json=decision, headers={"origin": "http://other.test"}).status_code == 403
        assert client.get("/photo", params={"id": card["id"]}, headers={"host": "other.test"}).status_code == 403
        assert client.get("/photo", params={"id": card["path"]}).status_code == 404
        assert client.post("/api/decide", content=b"[").status_code == 400
        assert not (lab / NAME).exists()
        (lab / NAME).write_text("photo,label\nhealthy/0.png,helthy\n")
        assert "line 2: helthy" in client.post("/api/decide", json=decision).json()["error"]
        assert (lab / NAME).read_text() == "photo,label\nhealthy/0.png,helthy\n"
