"""`fedleaf serve` as a real process on loopback, through its endpoints."""

import asyncio
import json
import re
import signal
import socket
from contextlib import ExitStack

import httpx
import pytest
import uvicorn
from uvicorn.server import ServerState

from fedleaf_client.diagnosis.web import connections
from fedleaf_client.diagnosis.web.page_files import MAX_BYTES
from processes import Process
from support import command

UPLOAD = b"POST /api/diagnose HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
STALLS = {"idle": b"", "half the headers": UPLOAD[:30], "half an upload": UPLOAD % 1000 + bytes(500)}


@pytest.fixture(scope="module")
def address(model, tmp_path_factory):
    root = tmp_path_factory.mktemp("serve")
    (scratch := root / "tmp").mkdir()
    server = Process(command("serve", model, "--port", 0), root / "log", TMPDIR=str(scratch))
    try:
        address, port = re.search(r"(http://127\.0\.0\.1:(\d+))", server.until("Ctrl-C").output).groups()
        yield address
        with socket.create_connection(("127.0.0.1", int(port))) as stalled:
            stalled.sendall(STALLS["half an upload"])
            httpx.get(address, trust_env=False, timeout=60)
            server.popen.send_signal(signal.SIGINT)
            assert len(server.ends().splitlines()) == 1
        assert not list(scratch.iterdir())
    finally:
        server.kill()


@pytest.fixture
def client(address):
    with httpx.Client(base_url=address, trust_env=False, timeout=60) as client:
        yield client


@pytest.fixture
def photos(federation):
    return sorted((federation.root / "west" / "train" / "purple <b>$blotch$").iterdir())[:2]


def test_the_endpoint_answers_as_predict_does(client, fedleaf, model, photos):
    answers = [client.post("/api/diagnose", params={"name": str(p)}, content=p.read_bytes()).json() for p in photos]
    assert answers[0]["heat_map"].startswith("data:image/jpeg")
    for answer, row in zip(answers, json.loads(fedleaf("predict", model, *photos, "--json")[1]), strict=True):
        assert row.items() <= answer.items()
    assert (
        client.post("/api/csv", json=answers).content.decode("utf-8-sig")
        == fedleaf("predict", model, *photos, "--csv")[1]
    )
    (plant,) = json.loads(fedleaf("predict", model, *photos, "--plant", "--json")[1])
    assert client.post("/api/combine", json=answers).json() == plant | {"photo": "plant"}


@pytest.mark.parametrize(
    ("path", "sent", "status", "message"),
    [
        ("diagnose", {"content": b""}, 422, "empty"),
        ("diagnose", {"content": b"%PDF-1.4"}, 422, "no picture"),
        ("diagnose", {"content": bytes(MAX_BYTES + 1)}, 413, "40 MB"),
        ("diagnose", {"content": (bytes(MAX_BYTES // 10) for _ in range(11))}, 413, "40 MB"),
        ("diagnose", {"files": {"photo": b"x"}}, 415, "--data-binary"),
        ("diagnose", {"headers": {"origin": "http://other.example"}}, 403, "other sites"),
        ("diagnose", {"headers": {"host": "other.example"}}, 403, "--host"),
        ("diagnose", {"params": {"model": "an earlier one"}}, 409, "Reload"),
        ("combine", {"json": []}, 400, "JSON list"),
        ("combine", {"json": [{"photo": "a", "label": "x", "probabilities": {"x": 1}}]}, 400, "JSON list"),
        ("csv", {"content": b"{"}, 400, "JSON list"),
    ],
)
def test_bad_requests_get_a_reason(client, path, sent, status, message):
    response = client.post(f"/api/{path}", **sent)
    assert response.status_code == status
    assert message in response.json()["error"]


@pytest.mark.parametrize("stall", STALLS)
def test_stalled_connections_lock_nobody_out(client, photos, stall):
    photo, place = photos[0].read_bytes(), (client.base_url.host, client.base_url.port)
    with ExitStack() as stack:
        slow = stack.enter_context(socket.create_connection(place, timeout=60))
        slow.sendall(UPLOAD % len(photo))
        for number in range(100):
            stack.enter_context(socket.create_connection(place)).sendall(STALLS[stall])
            slow.sendall(photo[number : number + 1])
            if number % 10 == 0:
                # On a new connection, which the server accepts only after the earlier ones.
                assert httpx.get(f"{client.base_url}/api/model", trust_env=False).status_code == 200
        assert httpx.post(f"{client.base_url}/api/diagnose", content=photo, trust_env=False, timeout=60).json()["label"]
        slow.sendall(photo[100:])
        assert slow.recv(12) == b"HTTP/1.1 200"


def test_silence_ends_a_connection_unless_the_server_is_the_slow_one(monkeypatch):
    monkeypatch.setattr(connections, "_SILENCE_S", 0.05)

    async def slow_app(scope, receive, send):
        await receive()
        await asyncio.sleep(0.2)
        await send({"type": "http.response.start", "status": 204})
        await send({"type": "http.response.body"})

    async def reply_to(request):
        ours, theirs = socket.socketpair()
        ours.sendall(request)
        config = uvicorn.Config(slow_app, ws="none", log_config=None)
        loop = asyncio.get_running_loop()
        await loop.connect_accepted_socket(lambda: connections.Connection(config, ServerState(), {}), theirs)
        with ours:
            ours.setblocking(False)
            return await asyncio.wait_for(loop.sock_recv(ours, 12), 30)

    assert [asyncio.run(reply_to(request)) for request in STALLS.values()] == [b""] * 3
    assert asyncio.run(reply_to(UPLOAD % 0)) == b"HTTP/1.1 204"


def test_a_taken_port_is_named(fedleaf, model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --port" in fedleaf("serve", model, "--port", taken.getsockname()[1])[0]
