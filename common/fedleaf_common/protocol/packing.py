"""Requests as they travel inside an invite, where no Flower message carries them."""

import json

import safetensors.numpy
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

from fedleaf_common.protocol import wire
from fedleaf_common.protocol.enrolment import Packed
from fedleaf_common.protocol.messages import Failure, LabError, Payload


def pack(payload: Payload) -> Packed:
    """Return a request's fields and arrays, as a message would hold them."""
    content = wire.pack(payload)
    arrays = {name: array.numpy() for name, array in wire.arrays_of(content).items()}
    return Packed(fields=json.dumps(wire.fields_of(content)), arrays=safetensors.numpy.save(arrays))


def unpack(kind: type[wire.P], packed: Packed) -> wire.P:
    """Return the request that was packed. Raises LabError if it is not of this kind."""
    try:
        arrays = {name: Array(array) for name, array in safetensors.numpy.load(packed.arrays).items()}
    except safetensors.SafetensorError as error:
        raise LabError(Failure.MALFORMED) from error
    content = RecordDict({"fields": ConfigRecord({"json": packed.fields}), "arrays": ArrayRecord(arrays)})
    return wire.unpack(kind, content)
