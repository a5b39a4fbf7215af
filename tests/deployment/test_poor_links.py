"""A real agent, gateway and SuperLink across a link that is slow or breaks, with the times scaled down."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import Mock

import httpx
import numpy as np
import pytest
from flwr.app import Message
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.links import bare_server, lab_at_work, round_message, transfer
from benchmarks.poor_link import poor_link
from fedleaf_client.deployment import admission, connection
from fedleaf_client.deployment.admission import Backoff
from fedleaf_common import identity, progress
from fedleaf_common.flower_internals import link_grid, node, pieces
from fedleaf_common.flower_internals.depot import PartialReply
from fedleaf_common.flower_internals.node import Node
from fedleaf_common.progress import Progress
from fedleaf_common.protocol import wire
from fedleaf_common.protocol.enrolment import RefusedError
from fedleaf_common.protocol.messages import Contribution

pytestmark = pytest.mark.slow

SIZE = 400_000
REQUEST, REPLY = (
    wire.pack(Contribution(arrays={"noise": np.random.default_rng(seed).random(SIZE // 8)})) for seed in (1, 2)
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with bare_server(tmp_path_factory.mktemp("links") / "server") as server:
        yield server


@pytest.fixture
def hurried(monkeypatch):
    monkeypatch.setattr(connection, "_SILENCE_S", 0.7)
    monkeypatch.setattr(connection, "_CONNECT_S", 0.3)
    monkeypatch.setattr(admission, "_TELL_AFTER_S", 0.4)
    monkeypatch.setattr(node, "_PIECE_S", 0.1)
    monkeypatch.setattr(node, "_SHOW_AFTER_S", 0)
    monkeypatch.setattr(progress, "_LOG_INTERVAL_S", 0.1)


class Lab:
    """A lab on loopback that is driven by hand."""

    def __init__(self, server, name):
        self.connection = server.enrol(name, server.folder.site.port)
        self.start()
        self.node_id = server.node_of(self.connection)

    def start(self):
        key, patience = identity.public_pem(self.connection.key), Backoff(self.connection, Progress(), 0)
        self.node = Node(self.connection.http, key, patience, Progress())

    def receive(self, asking):
        while (request := self.node.receive()) is None:
            assert not asking.done()
        return request

    def answer(self, request):
        return self.node.send(request, Message(REPLY, reply_to=request))


@pytest.fixture
def lab(server, request):
    return Lab(server, request.node.name[-30:])


@pytest.fixture
def ask(server, lab):
    with ThreadPoolExecutor(1) as pool:
        yield lambda timeout=30: pool.submit(server.ask, lab.node_id, REQUEST, timeout)


@pytest.mark.parametrize(("up", "verb"), [(True, "Sending"), (False, "Receiving")])
def test_a_transfer_shows_its_progress_and_goes_on_after_a_cut(server, hurried, up, verb):
    with poor_link(server.folder.site.port, bits_per_s=4e6, delay_s=0.005) as relay:
        done = transfer(server, relay, verb, round_message(SIZE, 0), up=up, cut_s=2)
    assert (done.intact, done.answers) == (True, 1)
    assert 1 < done.carried / done.size < 1.3
    assert any(line.startswith(verb) and "%" in line for line in done.told)


def test_a_slow_link_costs_neither_the_deadline_nor_a_false_alarm(server, hurried, monkeypatch):
    monkeypatch.setattr(link_grid, "_PHASES", 100)
    monkeypatch.setattr(admission, "_TELL_AFTER_S", 1)
    with poor_link(server.folder.site.port, bits_per_s=2e6, delay_s=0.005) as relay:
        slow = server.enrol("slow", relay.port)
        with lab_at_work(server, "slow", slow, lambda request: REPLY) as transcript:
            assert server.ask(server.node_of(slow), REQUEST, timeout=2).object_id == REPLY.object_id
    assert not [line for line in transcript.lines if "%" not in line]


def test_a_lab_hears_that_the_server_does_not_answer_only_when_no_call_gets_through(lab, monkeypatch, capsys):
    monkeypatch.setattr(admission, "_TELL_AFTER_S", 0.2)
    monkeypatch.setattr(admission, "_MAX_INTERVAL_S", 0)

    def fail_twice(tries, beating):
        tries.append(time.monotonic())
        if len(tries) == 2:
            time.sleep(0.3)
            if beating:
                lab.node.beat()
        if len(tries) <= 2:
            raise httpx.ReadTimeout("")

    for beating in (True, False):
        Backoff(lab.connection, Progress(), None).call(partial(fail_twice, [], beating))
        told = capsys.readouterr().err
        assert ("does not answer" in told) == ("answers again" in told) == (not beating)


@pytest.mark.parametrize("parting", [Node.leave, lambda node: None], ids=["stopped", "killed"])
def test_a_restarted_lab_gets_the_same_request_and_goes_on_with_its_upload(lab, ask, monkeypatch, parting):
    monkeypatch.setattr(link_grid, "_RECONNECT_S", 0)
    monkeypatch.setattr(link_grid, "_WATCH_S", 0)
    monkeypatch.setattr(pieces, "MAX_PIECE_BYTES", SIZE // 8)
    asking, sent = ask(), []
    first = lab.receive(asking)

    def count_and_interrupt(response):
        if response.url.path == pieces.REPLY_PATH:
            sent.append(len(response.request.content))
            if len(sent) == 6:
                raise KeyboardInterrupt

    lab.connection.http.event_hooks["response"].append(count_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        lab.answer(first)
    parting(lab.node)
    time.sleep(0.2)
    lab.start()
    again = lab.receive(asking)
    assert again.content.object_id == REQUEST.object_id
    assert lab.answer(again)
    assert asking.result().object_id == REPLY.object_id
    assert sum(sent) < 1.1 * SIZE


def test_polls_reach_the_link_only_when_it_has_a_request_even_behind_a_withdrawn_one(server, lab, ask, monkeypatch):
    link = server.running.link
    monkeypatch.setattr(link, "fleet", Mock(wraps=link.fleet))
    assert lab.node.receive() is None
    assert not link.fleet.called
    assert ask(0.1).result(30) is None
    asking = ask()
    assert lab.answer(lab.receive(asking))
    assert asking.result().object_id == REPLY.object_id


def test_a_lab_that_stays_away_is_given_up_and_learns_so(lab, ask, monkeypatch):
    monkeypatch.setattr(link_grid, "ABSENCE_S", 0)
    asking = ask(3600)
    request = lab.receive(asking)
    lab.node.leave()
    assert asking.result(30) is None
    assert not lab.answer(request)
    assert lab.node.receive() is None


def test_a_revoked_lab_is_not_waited_for(server, lab, ask):
    asking = ask(3600)
    lab.receive(asking)
    server.running.link.admit(list)
    assert asking.result(30) is None


def test_a_reply_that_the_link_loses_is_asked_for_again_but_not_for_ever(lab, ask, monkeypatch):
    frame = pieces.frame
    asking = ask(3600)
    for _ in range(3):
        request = lab.receive(asking)
        with monkeypatch.context() as patch:
            patch.setattr(pieces, "frame", lambda parts: frame(parts[:-1]))
            lab.answer(request)
    assert asking.result(30) is None


def test_a_repeated_last_piece_is_harmless(lab, ask):
    asking = ask()
    request = lab.receive(asking)
    assert lab.answer(request) and lab.answer(request)
    assert asking.result().object_id == REPLY.object_id
    assert lab.node.receive() is None


def test_the_gateway_refuses_anothers_request_and_pieces_that_are_too_large_or_no_message(server, lab, ask):
    asking = ask()
    request, http = lab.receive(asking), lab.connection.http
    piece = {"node_id": lab.node_id, "message_id": request.metadata.message_id, "digest": "", "size": 3, "offset": 0}
    with pytest.raises(RefusedError):
        Lab(server, "other").connection.http.post(pieces.REQUEST_PATH, params=piece | {"length": 100})
    for body in (bytes(pieces.MAX_PIECE_BYTES + 1), iter([bytes(pieces.MAX_PIECE_BYTES), b"x"])):
        with pytest.raises(RefusedError, match="too-large"):
            http.post(pieces.REPLY_PATH, params=piece | {"digest": "large"}, content=body)
    for wrong in ({}, {"offset": -1}, {"size": pieces.MAX_BUNDLE_BYTES + 1}):
        assert http.post(pieces.REPLY_PATH, params=piece | wrong, content=b"\xff\xff\xff").status_code == 400
    assert lab.answer(request)
    assert asking.result().object_id == REPLY.object_id


@settings(max_examples=20)
@given(st.binary(max_size=40), st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40))))
def test_pieces_that_repeat_overlap_or_leave_gaps_never_garble_a_reply(content, spans):
    reply = PartialReply("", len(content))
    for offset, length in spans:
        reply.write(offset, content[offset : offset + length])
        assert content.startswith(reply.content)
    reply.write(0, content + b"surplus")
    assert reply.content == content


def test_a_note_cannot_steer_the_terminal(capsys):
    Progress().note("red\x1b[31m\x9b\r\nnext")
    assert capsys.readouterr().err == "red\\u001b[31m\\u009b\\u000d\nnext\n"
