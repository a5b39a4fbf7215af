"""The coordinator's status page, and what it advises."""

import time

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from fedleaf_common.errors import FedleafError
from fedleaf_common.storage import files
from fedleaf_server.deployment import status_page
from fedleaf_server.deployment.presence import Live
from fedleaf_server.deployment.seasons import StartOptions, choose_run
from processes import Site
from scripted import Scripted, labs_named

ODD = "<script>alert(1)</script>" + "w" * 39
QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
QUIET += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@pytest.fixture
def site(tmp_path):
    """A server in round 3 of 8, where a works, b is there, c is absent, and a fourth lab has not used its invite."""
    site = Site(tmp_path).init()
    for lab in "abc":
        token = site.invite(lab).token
        with site.server.roster.edit() as roster:
            roster.enrol(token, lab)
    site.server.invite(ODD, tmp_path / "odd.invite", 1)
    run = choose_run(site.server.runs, StartOptions(rounds=8))
    with pytest.raises(FedleafError):
        Scripted(run.folder, labs_named("abc"), away=lambda lab, number: number == 3).coordinate(rounds=8)
    running(site, present=["a", "b"], activity={"a": "working"}, waiting=None)
    return site


def running(site, **live):
    files.save(site.server.live, Live(time=time.time() + 600, **live))


def test_the_page_says_who_is_there_what_is_awaited_and_what_to_do(site):
    with status_page.serving(site.server, 0) as address:
        text = httpx.get(address, trust_env=False).text
    for part in (
        "Run 1: round 3 of 8",
        "Waiting for the answer of a.",
        "w, c: not connected",
        "After round 1",
        "50.0%",
    ):
        assert part in text
    assert "&lt;script&gt;alert" in text and "<script>alert" not in text


@pytest.mark.parametrize("headers", [{"host": "leaves.example.org"}, {"origin": "http://leaves.example.org"}])
def test_no_other_site_can_read_the_page(site, headers):
    with status_page.serving(site.server, 0) as address:
        assert address.startswith("http://127.0.0.1:")
        assert httpx.get(address, headers=headers, trust_env=False).status_code == 403
        assert httpx.post(address, trust_env=False).status_code == 405


def test_a_port_in_use_is_named(site, fedleaf):
    with status_page.serving(site.server, 0) as address:
        error, _ = fedleaf("server", "status", site.server.path, "--page-port", address.rpartition(":")[2])
    assert "Give another --page-port" in error


@pytest.mark.slow
def test_the_page_fits_a_phone_refreshes_itself_and_says_when_it_no_longer_does(site, chromium):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=QUIET).new_page()
        page.set_viewport_size({"width": 390, "height": 800})
        page.clock.install()
        with status_page.serving(site.server, 0) as address:
            page.goto(address)
            assert page.evaluate("document.documentElement.scrollWidth") == 390
            running(site, waiting="Round 3 needs 3 labs, and has 2.")
            page.clock.run_for(3000)
            expect(page.locator(".banner")).to_contain_text("Round 3 needs 3 labs", timeout=30_000)
        expect(page.locator("#stale")).to_contain_text("has ended", timeout=30_000)
