"""A name for the code that made something, so that a cache never gives one version what another has computed."""

import hashlib
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import fedleaf_client

_CLIENT = Path(fedleaf_client.__file__).parent


def code_digest(sources: Sequence[Path | str], libraries: Sequence[str]) -> str:
    """A digest of the Python files in some folders, and of the versions of fedleaf and of some libraries.

    A relative folder lies in `fedleaf_client`.
    """
    digest = hashlib.sha256(" ".join(map(version, ("fedleaf", *libraries))).encode())
    for folder in sources:
        for path in sorted((_CLIENT / folder).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
