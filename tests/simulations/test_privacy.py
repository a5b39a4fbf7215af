"""Every message of a whole run, as captured at the Grid."""

import json
from collections import defaultdict

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord
from PIL import Image

from fedleaf_common.classes import names
from fedleaf_common.protocol import wire
from fedleaf_server.checkpoint import Checkpoint
from support import CLASSES


def parts(message):
    content = message.content
    kinds = {name: type(record) for name, record in content.items()}
    assert kinds.items() <= {"arrays": ArrayRecord, "fields": ConfigRecord}.items()
    assert list(content["fields"]) == ["json"]
    return {name: array.numpy() for name, array in wire.arrays_of(content).items()}, content["fields"]["json"]


def test_the_capture_covers_the_whole_run(federation):
    kinds = {message.metadata.message_type.partition(".")[2] for message in federation.replies}
    assert kinds == {"describe", "round", "deliver", "review", "members", "fusions", "finish"}
    assert len(federation.replies) == len(federation.requests)


def test_no_message_holds_a_name_or_a_path(federation):
    files = {path.stem for path in federation.root.rglob("*.jpg")}
    secrets = {*CLASSES, *map(names.normalise, CLASSES), *files, "aardvark", "testcrop", str(federation.root)}
    for message in federation.requests + federation.replies:
        arrays, fields = parts(message)
        small = [array.tobytes() for array in arrays.values() if array.size < 1e5]
        everything = b"".join([fields.encode(), repr(message.metadata).encode(), *map(str.encode, arrays), *small])
        assert not [secret for secret in secrets if secret.lower().encode() in everything.lower()]


def test_replies_hold_only_the_listed_fields_and_integer_arrays(federation):
    pins = Checkpoint.load(federation.out / "server").history.pins
    public = {name: json.loads(pin.model_dump_json()) for name, pin in pins.items()}
    profile = {
        "weight": 1,
        "members": list(pins),
        "pins": public,
        "reach": dict.fromkeys(pins, 0.012),
        "parts": ["tail", "projection"],
    }
    receipt = {"members": list(pins), "fusion": {"rule": "auto", "optimiser": "irv-wsa"}}
    allowed = [{}, receipt | {"tunes": True}, receipt | {"tunes": False}, profile | {"min_labs": 2, "noise": 0}]
    shapes = {f"{part}/{n}": (span.stop - span.start,) for n, pin in pins.items() for part, span in pin.parts.items()}
    shapes |= {f"energy/{name}": (1,) for name in shapes} | {
        "trained": (names.SKETCH_SLOTS,),
        "validation": (2,),
        "fall": (1,),
    }
    for reply in federation.replies:
        arrays, fields = parts(reply)
        assert json.loads(fields) in allowed
        for path, array in arrays.items():
            name = path.removeprefix("arrays/")
            assert array.dtype.kind == "i"
            assert array.shape[1:] in [(6,), (10,)] if name == "counts" else array.shape == shapes[name]


def test_no_reply_grows_with_a_labs_photos_or_classes_as_a_head_or_per_photo_scores_would(federation):
    sent = defaultdict(list)
    for reply in federation.replies:
        sent[reply.metadata.src_node_id].append({name: array.shape for name, array in parts(reply)[0].items()})
    east, south, west = sent.values()
    assert east == south == west


def test_no_update_holds_pixels_or_a_class_anchor(federation):
    pixels = np.asarray(Image.open(next((federation.root / "east" / "train").rglob("*.jpg"))))[128, 120:128]
    anchor = names.anchors([names.class_key("testcrop", CLASSES[0], lab="east")])
    needles = [pixels.tobytes(), pixels.astype(np.int16).tobytes(), anchor.tobytes()]
    for reply in federation.replies:
        assert not any(needle in array.data for array in wire.arrays_of(reply.content).values() for needle in needles)
