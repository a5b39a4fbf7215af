"""Every message of a whole run, as captured at the Grid."""

import json
import shutil
from collections import defaultdict

import pytest
from flwr.app import ArrayRecord, ConfigRecord

from fedleaf_common import remoteness
from fedleaf_common.classes import names
from fedleaf_common.fusion import calibration
from fedleaf_common.protocol import wire
from fedleaf_server.checkpoint import Checkpoint
from support import CLASSES, captured, make_lab, run


def parts(message):
    content = message.content
    kinds = {name: type(record) for name, record in content.items()}
    assert kinds.items() <= {"arrays": ArrayRecord, "fields": ConfigRecord}.items()
    assert list(content["fields"]) == ["json"]
    return {name: array.numpy() for name, array in wire.arrays_of(content).items()}, content["fields"]["json"]


def test_the_capture_covers_the_whole_run(federation):
    kinds = {message.metadata.message_type.partition(".")[2] for message in federation.replies}
    assert kinds == {"describe", "round", "deliver", "review", "members", "fusions", "calibrate", "compare", "finish"}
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
        "parts": ["tail", "projection", "solution"],
        "compares": True,
    }
    receipt = {"members": list(pins), "fusion": {"rule": "auto", "optimiser": "irv-wsa"}}
    receipts = [receipt | {"tunes": able, "calibrates": able} for able in (True, False)]
    allowed = [{}, *receipts, profile | {"min_labs": 2, "noise": 0}]
    shapes = {f"{part}/{n}": (span.stop - span.start,) for n, pin in pins.items() for part, span in pin.parts.items()}
    shapes |= {f"energy/{name}": (1,) for name in shapes} | {
        "trained": (names.SKETCH_SLOTS,),
        "validation": (2,),
        "fall": (1,),
        "costs": calibration.TEMPERATURES.shape,
        "remoteness": remoteness.SHAPE,
    }
    for reply in federation.replies:
        arrays, fields = parts(reply)
        assert json.loads(fields) in allowed
        for path, array in arrays.items():
            name = path.removeprefix("arrays/")
            assert array.dtype.kind == "i"
            assert array.shape[-1] in (4, 6, 10) if name == "counts" else array.shape == shapes[name]


def test_no_reply_grows_with_a_labs_photos_or_classes_as_a_head_or_per_photo_scores_would(federation):
    sent = defaultdict(list)
    for reply in federation.replies:
        sent[reply.metadata.src_node_id].append({name: array.shape for name, array in parts(reply)[0].items()})
    east, south, west = sent.values()
    assert east == south == west


def content_of(reply):
    """A reply in a form to compare. The filter of classes holds random numbers, so only its filled slots count."""
    arrays, fields = parts(reply)
    values = {name: array != 0 if name.endswith("trained") else array for name, array in arrays.items()}
    return {name: array.tobytes() for name, array in values.items()}, fields


@pytest.mark.slow
@pytest.mark.parametrize("local_heads", [False, True])
def test_replies_never_depend_on_file_names_and_on_class_names_only_without_local_heads(recipe, tmp_path, local_heads):
    def replies(lab):
        with captured() as messages:
            run([lab], lab.parent / "run", recipe, rounds=1, local_heads=local_heads, alone=False, export=False)
        return [content_of(reply) for reply in messages.replies]

    lab = make_lab(tmp_path / "original" / "lab", CLASSES[1:3], train=5, test=1)
    other_files = shutil.copytree(lab, tmp_path / "files" / "lab")
    for photo in list(other_files.rglob("*.jpg")):
        photo.rename(photo.with_stem(f"farm-{photo.stem}"))
    other_classes = shutil.copytree(lab, tmp_path / "classes" / "lab")
    for folder in list(other_classes.glob(f"*/{CLASSES[1]}")):
        folder.rename(folder.with_name("blight"))
    original = replies(lab)
    same = [replies(other_files) == original, replies(other_classes) == original]
    assert same == [True, local_heads]
