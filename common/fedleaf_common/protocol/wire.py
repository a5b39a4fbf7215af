"""Messages as Flower records: arrays in an ArrayRecord, and the other fields as one JSON string."""

import json
from typing import Any, TypeVar

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

from fedleaf_common.protocol.messages import Failure, LabError, Payload

P = TypeVar("P", bound=Payload)


def pack(payload: Payload) -> RecordDict:
    """Return the content of the Flower message that carries a payload."""
    arrays = {}
    for field, value in payload:
        if isinstance(value, np.ndarray):
            arrays[field] = Array(value)
        elif isinstance(value, dict):
            arrays |= {f"{field}/{key}": Array(item) for key, item in value.items() if isinstance(item, np.ndarray)}
    fields = payload.model_dump_json(exclude={name.partition("/")[0] for name in arrays})
    content = RecordDict({"fields": ConfigRecord({"json": fields})})
    if arrays:  # Even an empty record costs a request of its own.
        content["arrays"] = ArrayRecord(arrays)
    return content


def unpack(kind: type[P], content: RecordDict) -> P:
    """Return the payload in a message's content. Raises LabError if it is not of this kind."""
    try:
        fields = fields_of(content)
        for name, array in arrays_of(content).items():
            field, _, key = name.partition("/")
            if key:
                fields.setdefault(field, {})[key] = array.numpy()
            else:
                fields[field] = array.numpy()
        return kind.model_validate(fields)
    except (KeyError, TypeError, ValueError, EOFError, AttributeError) as error:
        raise LabError(Failure.MALFORMED) from error


def fields_of(content: RecordDict) -> dict[str, Any]:
    """Return a message's fields other than its arrays."""
    fields: dict[str, Any] = json.loads(str(content.config_records["fields"]["json"]))
    return fields


def arrays_of(content: RecordDict) -> ArrayRecord:
    """Return a message's arrays."""
    return content.array_records.get("arrays", ArrayRecord())


def size_bytes(content: RecordDict) -> int:
    """Return the size of a message's content."""
    return sum(record.count_bytes() for record in content.values())
