"""The page as a folder of static files, with the model and the runtime that let a phone work without a network."""

import gzip
import hashlib
import json
from pathlib import Path

from fedleaf_client.diagnosis import half_precision
from fedleaf_client.diagnosis.model import Model
from fedleaf_client.diagnosis.web.local_words import LocalWords
from fedleaf_client.diagnosis.web.page_files import SETTINGS, page_files
from fedleaf_client.diagnosis.web.runtime import load_runtime
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_common.storage import files, output_paths

_SERVICE_WORKER = "service-worker.js"
_RUNTIME = "onnxruntime.js"
_PIECES = "pieces"
_PIECE_BYTES = 2**20
"""A download that breaks off loses at most one piece."""


def write_app(model: Model, out: Path, words: LocalWords, runtime_file: Path | None, progress: Progress) -> int:
    """Write the app, or replace the one in `out`. Returns the number of bytes that a phone downloads."""
    _require_plain_input(model)
    output_paths.require_own_folder(out / SETTINGS, "fedleaf app", "Give an empty folder as --out.")
    runtime = load_runtime(runtime_file, progress)
    wasm_paths, wasm_pieces = _in_pieces(runtime.wasm)
    model_paths, model_pieces = _in_pieces(_even_bytes_first(half_precision.halved_if_faithful(model, progress)))
    page = page_files(model, words, {"script": _RUNTIME, "wasm": wasm_paths, "model": model_paths})
    downloads = {SETTINGS: page[SETTINGS]} | page | {_RUNTIME: runtime.script} | wasm_pieces | model_pieces
    downloads[_SERVICE_WORKER] = _service_worker(downloads)
    for path, data in (downloads | {"licences.txt": runtime.licences}).items():
        files.write_atomically(out / path, data)
    for piece in (out / _PIECES).glob("*.bin"):
        if f"{_PIECES}/{piece.name}" not in downloads:
            files.remove(piece)
    return sum(map(len, downloads.values()))


def _require_plain_input(model: Model) -> None:
    if preparation := model.metadata.preparation:
        stages = ", ".join(stage.stage for stage in preparation.stages) or f"a resize to {preparation.size} pixels"
        raise FedleafError(
            f"{model.path} needs preprocessing that a browser cannot do ({stages}). Use `fedleaf serve`, which shows "
            "the same page and computes on this machine, or train with a recipe that has none, such as default."
        )


def _even_bytes_first(data: bytes) -> bytes:
    """The high and the low bytes of 16-bit weights compress far better apart. The page puts them back."""
    return data[::2] + data[1::2]


def _in_pieces(data: bytes) -> tuple[list[str], dict[str, bytes]]:
    """The paths of the gzipped pieces in order, and their content.

    They do not end in .gz, for which some hosts would tell the browser to unpack them first.
    """
    starts = range(0, len(data), _PIECE_BYTES)
    pieces = [gzip.compress(data[start : start + _PIECE_BYTES], 6, mtime=0) for start in starts]
    paths = [f"{_PIECES}/{hashlib.sha256(piece).hexdigest()[:16]}.bin" for piece in pieces]
    return paths, dict(zip(paths, pieces, strict=True))


def _service_worker(downloads: dict[str, bytes]) -> bytes:
    """It lists every file's checksum, so any change to the app changes it, which is how a browser learns of one."""
    listed = {
        path: {"sha256": hashlib.sha256(data).hexdigest(), "bytes": len(data)} for path, data in downloads.items()
    }
    source = Path(__file__).with_name(_SERVICE_WORKER).read_text(encoding="utf-8")
    return f"const FILES = {json.dumps(listed, indent=1)};\n\n{source}".encode()
