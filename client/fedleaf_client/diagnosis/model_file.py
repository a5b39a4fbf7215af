"""A model.onnx on disk: sealing one, and opening one only if it is whole and ours."""

import zlib
from pathlib import Path
from typing import TYPE_CHECKING

import onnxruntime

from fedleaf_client.diagnosis.metadata import INPUT, KEY, OUTPUT, OUTPUTS, PREPARED_INPUT, Checksum, Metadata
from fedleaf_common.errors import FedleafError
from fedleaf_common.storage import files

if TYPE_CHECKING:
    import onnx

_REMEDY = "Copy model.onnx from the run again."

onnxruntime.disable_telemetry_events()


def sealed(model: "onnx.ModelProto", metadata: Metadata) -> bytes:
    """The content of a model file."""
    return b"".join(sealed_parts(model, metadata))


def sealed_parts(model: "onnx.ModelProto", metadata: Metadata) -> tuple[bytes, bytes]:
    """The graph's bytes, and the metadata that vouches for them. Protobuf reads two messages end to end as one."""
    model.ClearField("metadata_props")
    graph = model.SerializeToString()
    end = type(model)()
    checked = metadata.model_copy(update={"checksum": Checksum(length=len(graph), crc32=zlib.crc32(graph))})
    end.metadata_props.add(key=KEY, value=files.to_json(checked))
    return graph, end.SerializeToString()


def session_of(model: Path | bytes, threads: int = 0) -> onnxruntime.InferenceSession:
    """A session on the CPU, with so many threads or else one for each core. They do not spin between photos."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def open_model(path: Path) -> tuple[onnxruntime.InferenceSession, Metadata]:
    """The session and the metadata of a model file that is whole."""
    if not path.is_file():
        raise FedleafError(f"There is no model file at {path}. A run leaves one at RUN/labs/<lab>/model.onnx.")
    try:
        session = session_of(path)
    except Exception as error:  # onnxruntime's errors share no narrower base class
        raise FedleafError(
            f"{path} is damaged or is no fedleaf model. {_REMEDY} If a newer fedleaf made it, upgrade."
        ) from error
    if (text := session.get_modelmeta().custom_metadata_map.get(KEY)) is None:
        raise FedleafError(f"{path} is an ONNX file, but no fedleaf model. Give the model.onnx of a lab.")
    metadata = files.parse(Metadata, text, path, _REMEDY)
    if not (_fits(session, metadata) and _whole(path, metadata.checksum)):
        raise damaged(path)
    return session, metadata


def damaged(path: Path) -> FedleafError:
    """The error for a model file that is not whole."""
    return FedleafError(f"{path} is damaged, or was changed after fedleaf wrote it. {_REMEDY}")


def _fits(session: onnxruntime.InferenceSession, metadata: Metadata) -> bool:
    sizes = {INPUT: metadata.size, PREPARED_INPUT: metadata.preparation and metadata.preparation.size}
    outputs = {port.name: port.shape for port in session.get_outputs()}
    return (
        all(port.shape[1:] == [sizes.get(port.name)] * 2 + [3] for port in session.get_inputs())
        and tuple(outputs) == (OUTPUTS if metadata.safeguards else (OUTPUT,))
        and outputs[OUTPUT][1:] == [len(metadata.classes)]
    )


def _whole(path: Path, checksum: Checksum | None) -> bool:
    if checksum is None:
        return True
    crc32 = 0
    with path.open("rb") as file:
        while block := file.read(max(0, min(2**20, checksum.length - file.tell()))):
            crc32 = zlib.crc32(block, crc32)
    return crc32 == checksum.crc32
