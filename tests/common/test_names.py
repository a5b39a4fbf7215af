import hashlib

import numpy as np

from fedleaf_common.classes import names


def key(name, crop="tomato", lab="north"):
    return names.class_key(crop, name, lab=lab)


def test_spelling_does_not_change_a_class():
    assert len({key(name) for name in ("Late_blight", "late blight", " LATE-BLIGHT", "LateBlight")}) == 1
    assert key("Caf\u00e9") == key("Cafe\u0301")
    assert key("late blight") != key("late blight", crop="potato")


def test_bare_numbers_stay_private_to_their_lab():
    assert key("3", lab="north") != key("3", lab="south")
    assert key("race 3", lab="north") == key("race 3", lab="south")


def test_anchors_and_sketches_never_change():
    """Stored backbones depend on these values."""
    anchor = names.anchors([key("Late_blight")])[0]
    assert np.packbits(anchor > 0).tobytes() == hashlib.shake_256(b"fedleaf anchor 1\0tomato/lateblight").digest(16)
    assert np.allclose(np.abs(anchor), 128**-0.5)
    assert np.flatnonzero(names.sketch([key("Late_blight")])).tolist() == [
        2955,
        7896,
        9710,
        9750,
        10689,
        10747,
        12620,
        13960,
    ]


def test_a_summed_sketch_knows_every_labs_classes_and_no_others():
    total = sum(names.sketch(key(f"class {lab} {i}") for i in range(25)) for lab in "abcd")
    assert all(names.in_sketch(key(f"class {lab} {i}"), total) for lab in "abcd" for i in range(25))
    assert not any(names.in_sketch(key(f"other {i}"), total) for i in range(2000))
