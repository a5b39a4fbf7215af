"""Comparing a record of today with the JSON that a release stored."""

import json
from pathlib import Path

_NOT_CARRIED_OVER = ("format", "crc32", "grouped", "lab_weights", "delivered")
"""A file's own version and checksum, and what a run works out again when it resumes."""


def read_json(path):
    return json.loads(Path(path).read_text())


def holds(new, old):
    """Whether `new` has every value of `old`, in the same place."""
    if isinstance(old, dict):
        return all(holds(new[key], value) for key, value in old.items() if key not in _NOT_CARRIED_OVER)
    if isinstance(old, list):
        return all(holds(*pair) for pair in zip(new, old, strict=True))
    return new == old
