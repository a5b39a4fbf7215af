"""Flower's protocol over HTTP: its calls, the proof of a node's key, and messages as trees of objects."""

import base64
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple, TypeVar

import httpx
from flwr.app import Message
from flwr.app.message import remove_content_from_message
from flwr.common.constant import SYSTEM_TIME_TOLERANCE, TIMESTAMP_HEADER, TIMESTAMP_TOLERANCE
from flwr.common.serde import message_to_proto
from flwr.proto import message_pb2
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER, FLEET_HTTP_SIGNATURE_HEADER
from flwr.supercore.inflatable import inflatable_object
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.supercore.protobuf.constants import PROTOBUF_MEDIA_TYPE

from fedleaf_common import identity
from fedleaf_common.flower_internals import set_message_id

Proto = TypeVar("Proto")

FLEET_PATH = "/v1/fleet/"
ACTIVATE_CALL = "activate-node"
FLEET_CALLS = (ACTIVATE_CALL, "deactivate-node", "send-node-heartbeat")
"""The calls that a lab makes itself. The depot makes those that move its messages."""
HEARTBEAT_S = 45
"""The link takes a node for gone after twice this, which outlasts a break of a minute."""
PROOF_HEADERS = (FLEET_HTTP_PUBLIC_KEY_HEADER, FLEET_HTTP_SIGNATURE_HEADER, TIMESTAMP_HEADER)
PROTOBUF_HEADERS = {"content-type": PROTOBUF_MEDIA_TYPE, "accept": PROTOBUF_MEDIA_TYPE}


class Proof(NamedTuple):
    """The key that signed a request, and whether it did so recently enough."""

    key: str
    timely: bool


class Parcel(NamedTuple):
    """A message ready to send: its header and tree first, then each object that the link lacks."""

    header: message_pb2.Message
    tree: message_pb2.ObjectTree
    objects: Mapping[str, inflatable_object.InflatableObject]


def call(http: httpx.Client, path: str, request: Any, kind: type[Proto], headers: Mapping[str, str] = {}) -> Proto:
    """Post one protobuf request, and return the response of this `kind`."""
    body = request.SerializeToString(deterministic=True)
    response = http.post(path, content=body, headers={**PROTOBUF_HEADERS, **headers}).raise_for_status()
    parsed: Proto = kind.FromString(response.content)  # type: ignore[attr-defined]
    return parsed


def prove(key: identity.PrivateKey, now: float) -> dict[str, str]:
    """The headers that show that a request comes from the holder of `key`."""
    stamp = datetime.fromtimestamp(now, UTC).isoformat()
    parts = identity.public_pem(key).encode(), identity.sign(key, stamp.encode())
    return dict(zip(PROOF_HEADERS, (*(base64.b64encode(part).decode() for part in parts), stamp), strict=True))


def proof_in(headers: Mapping[str, str]) -> Proof | None:
    """The key that signed a request, if one did."""
    try:
        key, signature, stamp = (headers[name] for name in PROOF_HEADERS)
        pem = base64.b64decode(key).decode()
        age = (datetime.now(UTC) - datetime.fromisoformat(stamp)).total_seconds()
        signed = identity.verifies(pem, stamp.encode(), base64.b64decode(signature))
    except (KeyError, ValueError, TypeError):
        return None
    return Proof(pem, -SYSTEM_TIME_TOLERANCE < age < TIMESTAMP_TOLERANCE) if signed else None


def wrap(message: Message) -> Parcel:
    """A message as the objects that Flower sends. This also gives it its id."""
    with inflatable_object.no_object_id_recompute():
        set_message_id(message, message.object_id)
        header = message_to_proto(remove_content_from_message(message))
        return Parcel(
            header, inflatable_object.get_object_tree(message), inflatable_object.get_all_nested_objects(message)
        )


def object_ids(tree: message_pb2.ObjectTree) -> list[str]:
    """The ids of a message's objects, each once."""
    return list(dict.fromkeys(node.object_id for node in inflatable_object.iterate_object_tree(tree)))


def unwrap(message_id: str, contents: dict[str, bytes]) -> Message | None:
    """The message that these objects form, if they form one."""
    try:
        message = inflate_object_from_contents(message_id, contents)
    except Exception:  # Flower's parsers raise whatever the bytes lead them to.
        return None
    if not isinstance(message, Message):
        return None
    set_message_id(message, message_id)
    return message
