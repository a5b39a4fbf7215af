"""ONNX Runtime Web, which runs a model in a browser: one pinned package from npm, checked before each use."""

import base64
import hashlib
import io
import shutil
import subprocess
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import onnxruntime

from fedleaf_client.data.scanning import cache_folder
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_common.storage import files

VERSION = "1.31.1"
INTEGRITY = "sha512-5GeH+bWQ+HxM10z7erGlsWqryrwMbSvm/1tkIsKTT48g0fI19VXVVC435t4t7VsPdSQeS7NmuZPXrQ73k82URw=="
"""As `npm view onnxruntime-web@VERSION dist.integrity` prints it."""

_PACKAGE = f"onnxruntime-web@{VERSION}"
_FILE = f"onnxruntime-web-{VERSION}.tgz"
_SCRIPT = "package/dist/ort.wasm.bundle.min.mjs"
_WASM = "package/dist/ort-wasm-simd-threaded.wasm"
_BY_HAND = f"run `npm pack {_PACKAGE}` on any machine, and give its file as --runtime {_FILE}"


class Runtime(NamedTuple):
    """The parts of the package that an app needs, and the licences that must go with them."""

    script: bytes
    wasm: bytes
    licences: bytes


def load_runtime(given: Path | None, progress: Progress) -> Runtime:
    """The runtime from the `given` package, or else from the cache, or else through the user's npm."""
    cached = cache_folder() / "runtime" / _FILE
    if given:
        if not _is_pinned(given):
            raise FedleafError(f"{given} is missing, damaged or not {_PACKAGE}. To get that, {_BY_HAND}.")
        package = given.read_bytes()
    elif _is_pinned(cached):
        package = cached.read_bytes()
    else:
        package = _fetched(progress)
    if not _is_pinned(cached):
        files.write_atomically(cached, package)
    parts = {}
    with tarfile.open(fileobj=io.BytesIO(package)) as archive:
        for member in archive:
            if member.name in (_SCRIPT, _WASM) and (file := archive.extractfile(member)):
                parts[member.name] = file.read()
    return Runtime(parts[_SCRIPT], parts[_WASM], _licences())


def _fetched(progress: Progress) -> bytes:
    npm = shutil.which("npm")
    if npm is None:
        raise FedleafError(f"The app needs {_PACKAGE}, and there is no npm to fetch it. Install npm, or {_BY_HAND}.")
    progress.note(f"Fetching {_PACKAGE} with npm (35 MB, only this once).")
    with TemporaryDirectory() as scratch:
        command = [npm, "pack", _PACKAGE, "--ignore-scripts", "--no-update-notifier", "--loglevel=error"]
        result = subprocess.run(command, cwd=scratch, capture_output=True, text=True, errors="replace", check=False)
        if result.returncode:
            said = "\n".join(result.stderr.splitlines()[:4])
            raise FedleafError(f"npm could not fetch {_PACKAGE}. Check the network, or {_BY_HAND}.\n{said}")
        if not _is_pinned(fetched := Path(scratch, _FILE)):
            raise FedleafError(f"What npm fetched does not match the checksum of {_PACKAGE}. Check npm's registry.")
        return fetched.read_bytes()


def _is_pinned(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return f"sha512-{base64.b64encode(hashlib.file_digest(file, 'sha512').digest()).decode()}" == INTEGRITY


def _licences() -> bytes:
    """The npm package only names its licence. The Python package of the same project has the text, and the notices."""
    folder = Path(onnxruntime.__file__).parent
    texts = [(folder / name).read_bytes() for name in ("LICENSE", "ThirdPartyNotices.txt")]
    start = f"This app is made with fedleaf (Apache-2.0). It holds ONNX Runtime Web {VERSION}, under these terms."
    return b"\n\n".join([start.encode(), *texts]).replace(b"\r\n", b"\n")
