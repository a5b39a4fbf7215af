"""What a real server refuses, and what the lab is told."""

import shutil
import ssl
import time
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import httpx
import pytest

from fedleaf_client.deployment import connection
from fedleaf_client.deployment.admission import Backoff
from fedleaf_client.deployment.connection import Connection
from fedleaf_common import identity
from fedleaf_common.errors import FedleafError
from fedleaf_common.flower_internals import transport
from fedleaf_common.flower_internals.node import Node
from fedleaf_common.progress import Progress
from fedleaf_common.protocol import enrolment
from fedleaf_common.protocol.enrolment import Invite, Refusal, RefusedError
from fedleaf_common.storage import files
from fedleaf_server.deployment import certificates, gateway
from processes import Site
from support import CLASSES, cli, make_lab

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("refusals")).init() as site:
        site.photos = make_lab(site.root / "photos", CLASSES[:2], train=3, test=1)
        site.process = site.start("--labs", 50).until("0 of 50 labs")
        yield site
        assert "Traceback" not in site.process.output


def enrolled(site, lab):
    lab = Connection(site.invite(lab), identity.new_key())
    lab.enrol()
    return lab


def online(lab):
    return Node(lab.http, identity.public_pem(lab.key), Backoff(lab, Progress(), 0), Progress())


def refusal(action):
    with pytest.raises(RefusedError) as caught:
        action()
    return caught.value.refusal


def refused_join(site, lab, **places):
    return site.join(lab, photos=site.photos, **places).ends(1)


def test_an_uninvited_key_is_refused(site):
    stranger = Connection(site.invite("someone").model_copy(update={"token": "guess"}), identity.new_key())
    assert refusal(lambda: online(stranger)) == refusal(stranger.standing) == Refusal.UNKNOWN_KEY
    assert refusal(stranger.enrol) == Refusal.INVITE_UNKNOWN


def test_a_members_public_key_is_no_use_without_its_private_key(site):
    member, key_header = enrolled(site, "member"), transport.PROOF_HEADERS[0]
    forged = transport.prove(identity.new_key(), time.time()) | {key_header: transport.prove(member.key, 0)[key_header]}
    assert member.standing().lab == "member"
    posted = refusal(lambda: member.http.post(enrolment.STANDING_PATH, headers=forged, auth=httpx.Auth()))
    assert posted == Refusal.UNKNOWN_KEY


def test_an_invite_works_once(site):
    first = enrolled(site, "once")
    first.enrol()
    assert "already used" in refused_join(site, "once")
    assert first.standing().lab == "once"


def test_an_expired_invite_is_refused(site):
    site.invite("late", days=1e-9)
    assert "invite has expired" in refused_join(site, "late")


def test_revoking_stops_a_connected_lab_and_an_unused_invite(site):
    node = online(enrolled(site, "faulty"))
    site.invite("unused")
    site.process.until(lambda: site.status().labs["faulty"].present)
    for lab in ("faulty", "unused"):
        assert cli("server", "revoke", site.server.path, lab).returncode == 0
    assert refusal(node.receive) == Refusal.REVOKED
    site.process.until("Lab faulty is revoked")
    assert "revoked or replaced" in refused_join(site, "unused")


def test_a_lab_that_lost_its_key_is_invited_again_and_the_old_key_dies(site):
    old = enrolled(site, "forgetful")
    new = enrolled(site, "forgetful")
    assert online(new).receive() is None
    assert refusal(old.standing) == Refusal.REVOKED


def test_a_wrong_certificate_is_refused_before_the_token_is_sent(site, tmp_path):
    other = Site(tmp_path).init().server.certificates.authority.read_text()
    files.save(site.root / "misled.invite", site.invite("misled").model_copy(update={"certificate": other}))
    assert "not the one that the invite pins" in refused_join(site, "misled")
    assert site.status().labs["misled"].state == "invited"


@pytest.mark.parametrize("chunked", [False, True])
def test_an_oversized_body_is_refused(site, chunked):
    lab = enrolled(site, f"heavy {chunked}")
    body = iter([bytes(gateway.MAX_CALL_BYTES), b"x"]) if chunked else bytes(gateway.MAX_CALL_BYTES + 1)
    assert refusal(lambda: lab.http.post(transport.FLEET_PATH + "activate-node", content=body)) == Refusal.TOO_LARGE


@pytest.mark.parametrize(
    "path",
    [
        "/v1/control/start-run",
        "/v1/control/list-nodes",
        "/v1/runtime/acquire-task",
        "/v1/fleet/register-node",
        "/v1/fleet/get-fab",
        "/v1/fleet/pull-object",
        "/v1/fleet/%2e%2e/control/list-nodes",
        "/docs",
        "/health",
    ],
)
def test_nothing_but_what_labs_need_is_at_the_public_port(site, path):
    lab = enrolled(site, "curious")
    assert lab.http.post(path, headers=transport.PROTOBUF_HEADERS).status_code == lab.http.get(path).status_code == 404


@pytest.mark.parametrize("error_s", [-3600, 3600, 90])
def test_a_wrong_clock_is_named_and_a_slightly_wrong_one_allowed_for(site, monkeypatch, error_s):
    lab = enrolled(site, f"clock {error_s}")
    monkeypatch.setattr(
        connection, "time", SimpleNamespace(time=lambda: time.time() + error_s, monotonic=time.monotonic)
    )
    assert refusal(lab.standing) == Refusal.CLOCK
    if abs(error_s) > enrolment.MAX_CLOCK_ERROR_S:
        with pytest.raises(FedleafError, match=f"clock is 60 minutes {'ahead' if error_s > 0 else 'behind'}"):
            lab.greet()
    else:
        lab.greet()
        assert online(lab).receive() is None


def test_a_version_mismatch_is_named_on_both_sides(site, monkeypatch):
    monkeypatch.setattr(enrolment, "PROTOCOL", enrolment.PROTOCOL + 1)
    lab = Connection(site.invite("modern"), identity.new_key())
    assert refusal(lab.enrol) == Refusal.VERSION
    with pytest.raises(FedleafError, match="Version mismatch"):
        lab.greet()


def test_a_port_in_use_and_a_second_start_are_named(site, tmp_path):
    assert "Another fedleaf" in site.start().ends(1)
    assert cli("server", "init", tmp_path / "s", "--host", "127.0.0.1", "--port", site.server.site.port).returncode == 0
    started = cli("server", "start", tmp_path / "s")
    assert (started.returncode, "the port is in use" in started.stderr) == (1, True)


def test_a_home_is_not_mixed_up_with_other_things(site):
    site.invite("tidy")
    assert "inside the photo folder" in refused_join(site, "tidy", home=site.photos / "home")
    assert "no lab's home" in refused_join(site, "tidy", home=site.server.path)
    shutil.copy(site.photos / "lab.toml", site.root / "tidy.invite")
    assert "Ask the coordinator for the invite again" in refused_join(site, "tidy")


def test_a_lab_that_never_answers_is_given_up_at_the_deadline_and_a_restarted_one_is_asked_again(tmp_path):
    with Site(tmp_path).init() as site:
        server = site.start("--labs", 2, "--deadline", 3).until("Waiting")
        slow, other = enrolled(site, "slow"), enrolled(site, "other")
        node, _ = online(slow), online(other)
        server.until(node.receive)
        restarted = online(slow)
        server.until(restarted.receive)
        assert "left out" not in server.output
        server.until("Lab slow is left out of the start: it did not answer in time")


def test_an_expired_certificate_is_renewed_at_the_start_and_old_invites_still_work(tmp_path, monkeypatch):
    monkeypatch.setattr(certificates, "_SERVER_DAYS", -1)
    with Site(tmp_path).init("patient") as site:
        lab = Connection(files.load(Invite, tmp_path / "patient.invite"), identity.new_key())
        expired = ssl.SSLCertVerificationError()
        expired.verify_code = 10
        with pytest.raises(FedleafError, match="fedleaf server renew"):
            lab.require_curable(expired)
        server = site.start().until("Waiting")
        lab.enrol()
        assert site.server.certificates.expires > datetime.now(UTC) + timedelta(days=700)
        server.popen.terminate()
        assert "Run the same command" in server.ends(130)
