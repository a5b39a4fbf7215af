"""The browser, and the page as `fedleaf serve` gives it."""

import socket
import threading

import pytest
import uvicorn
from playwright.sync_api import sync_playwright

from browsing import PHONE, QUIET, colour_model
from fedleaf_client.diagnosis.model import Model
from fedleaf_client.diagnosis.web.app import web_app
from fedleaf_client.diagnosis.web.local_words import LocalWords


class Served:
    """The page on a port of loopback, which stays the same when it is stopped and started."""

    def __init__(self):
        self.port = 0

    def start(self, model, words=None):
        listener = socket.create_server(("127.0.0.1", self.port))
        self.port = listener.getsockname()[1]
        self.address = f"http://127.0.0.1:{self.port}/"
        app = web_app(Model(model), words or LocalWords(), "127.0.0.1")
        self._server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
        self._thread = threading.Thread(target=self._server.run, args=[[listener]])
        self._thread.start()

    def stop(self):
        self._server.should_exit = True
        self._thread.join()


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    """The file of the model that tells photos by their colour."""
    return colour_model(tmp_path_factory.mktemp("colours") / "model.onnx")


@pytest.fixture
def served(colours):
    server = Served()
    server.start(colours)
    yield server
    server.stop()


@pytest.fixture(scope="module")
def playwright():
    with sync_playwright() as playwright:
        yield playwright


@pytest.fixture(scope="module")
def browser(playwright, chromium):
    return playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def profile(playwright, chromium, tmp_path):
    """A function that starts a browser which keeps its records on disk, from one start to the next."""
    started = []

    def start():
        options = {"executable_path": chromium, "args": QUIET, "viewport": PHONE}
        started.append(playwright.chromium.launch_persistent_context(tmp_path / "profile", **options))
        return started[-1]

    yield start
    for context in started:
        context.close()


@pytest.fixture
def page(browser, served):
    """The served page on a phone's screen. A test fails if its scripts do, or if it asks another site for anything."""
    errors = []
    requests = []
    with browser.new_context(viewport=PHONE, timezone_id="Asia/Kolkata") as context:
        context.on("weberror", lambda failure: errors.append(failure.error))
        context.on("request", lambda request: requests.append(request.url))
        page = context.new_page()
        page.goto(served.address)
        yield page
    assert not errors
    assert all(url.removeprefix("blob:").startswith(served.address) for url in requests)
