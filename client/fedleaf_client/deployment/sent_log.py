"""A lab's readable record of all that it sent. Each line is on disk before its message leaves."""

import hashlib
import json
import os
from datetime import datetime
from pathlib import Path

from flwr.app import Message

from fedleaf_common.protocol import wire
from fedleaf_common.protocol.messages import Failure

_HEADER = """\
# Everything that this lab sent to its server: time, kind of message, and content.
# Every array is masked. Between these lines the lab sent only signs of life: its public key, and the time, signed.
"""
_MEANINGS = {
    "query.describe": "the lab's coarse weight, backbones and settings",
    "query.open": "fresh public keys for one masked sum",
    "query.share": "shares of this sum's secrets, sealed for each peer",
    "query.survey": "the mean and the spread of each feature of a solved member",
    "train.round": "the change to the shared weights, a filter of classes, and a validation count",
    "query.confirm": "a signature on the list of labs in the sum",
    "query.unmask": "shares that let the server unmask the total",
    "evaluate.deliver": "receipt of the final weights",
    "query.review": "a validation count",
    "query.members": "pooled validation counts of each model of the ensemble",
    "query.fusions": "pooled validation counts of fusion candidates",
    "query.calibrate": "the validation photos' mean loss at each temperature, and for each crop their mean remoteness",
    "query.compare": "pooled validation counts of the shared model against training alone",
    "evaluate.finish": "word that the lab has its model",
}


class SentLog:
    """The file `sent.log` in a lab's home."""

    def __init__(self, home: Path) -> None:
        self._path = home / "sent.log"

    def write(self, kind: str, content: str) -> None:
        """Add an entry with the time, and wait until it is on disk."""
        with self._path.open("a", encoding="utf-8") as file:
            if file.tell() == 0:
                file.write(_HEADER)
            file.write(f"{datetime.now().astimezone():%Y-%m-%d %H:%M:%S%z}  {kind}  {content}\n")
            file.flush()
            os.fsync(file.fileno())

    def reply(self, message: Message) -> None:
        """Add an entry for a reply: its fields in full, and each array's shape and digest."""
        kind = message.metadata.message_type if message.metadata.message_type in _MEANINGS else "unknown"
        if message.has_error():
            self.write(kind, f"error code {message.error.code}: {Failure(message.error.code).explanation}")
            return
        lines = [f"{_MEANINGS[kind]} ({wire.size_bytes(message.content):,} bytes)"]
        if (fields := wire.fields_of(message.content)) not in ({}, {"arrays": {}}):
            lines.append(json.dumps(fields, ensure_ascii=False))
        for name, array in wire.arrays_of(message.content).items():
            shape = " x ".join(map(str, array.shape))
            digest = hashlib.sha256(array.data).hexdigest()[:16]
            lines.append(f"{name.removeprefix('arrays/')}: {shape} {array.dtype}, SHA-256 {digest}")
        self.write(kind, "\n    ".join(lines))
