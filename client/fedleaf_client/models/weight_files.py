"""The files of pretrained weights: downloaded at a pinned revision, carried in a folder, and checked either way."""

import hashlib
import logging
import re
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub

from fedleaf_common.errors import FedleafError
from fedleaf_common.storage import files

_HUB_FILE = "model.safetensors"
_BY_FOLDER = "run `fedleaf weights DIR` on a machine with internet, copy DIR here, and add `--weights DIR`"


@dataclass(frozen=True)
class Release:
    """A commit of a backbone's repository on the model hub, and the SHA-256 of its weights."""

    revision: str
    sha256: str


RELEASES = {
    "densenet201.tv_in1k": Release(
        "8d2e0f14ef7363343a1a15d6535db01e161ab3a9", "0f5db56213cd09ba5b4c53ddcdab0ae1c9a11bbd8fc07f0da71b0c099b2fd971"
    ),
    "efficientnet_b0.ra_in1k": Release(
        "1b5383e5f79cc0f7fc067e372f8f26a5fa73f26a", "d569899762ea9b1384ee07f4af64805cf8caa1c55f9253ebb1080dc40e87a2cd"
    ),
    "inception_v3.tv_in1k": Release(
        "393d84cc85c467d8fbc0dc81a65c04e87a32572c", "9c452c63a67fd03a38a78c401ba12d4be0e926df63c93403de3a29f6df20fefb"
    ),
    "mobilenetv3_large_100.ra_in1k": Release(
        "96f46a1c52932f27492dff66c72378eb99b443a7", "f425af34cc1cead2b5d6211f789a1f30b94835dc32f9c0fcc5a916e4fd2dde85"
    ),
    "resnet50.a1_in1k": Release(
        "767268603ca0cb0bfe326fa87277f19c419566ef", "773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb"
    ),
    "vgg16.tv_in1k": Release(
        "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f", "57b026918159a6bf9faf8405c3a551903768e7138989d9c6224a14227203fad8"
    ),
    "vit_small_patch14_dinov2.lvd142m": Release(
        "4610ca143709d58a633b6397a74412c2c3842454", "04d27f3400d059fc0cfd7d17dd1909a75bf3ea8fb3eeb48b97cb99e57ee20081"
    ),
}
"""Labs must start from the same weights, whichever day they download them. Other backbones come at their newest."""


@dataclass(frozen=True)
class WeightFile:
    """A file of weights, and the SHA-256 of its content."""

    path: Path
    sha256: str

    @classmethod
    def at(cls, path: Path) -> "WeightFile":
        """The file at a path, hashed."""
        with path.open("rb") as content:
            return cls(path, hashlib.file_digest(content, "sha256").hexdigest())


def from_hub(backbone: str, repository: str) -> WeightFile:
    """A whole copy from the hub's cache, under whichever revision it came. Failing that, a download."""
    release = RELEASES.get(backbone)
    revision = release.revision if release else "main"
    for known_as in dict.fromkeys([revision, "main"]):
        cached = huggingface_hub.try_to_load_from_cache(repository, _HUB_FILE, revision=known_as)
        if isinstance(cached, str) and _is_whole(file := WeightFile.at(Path(cached)), release):
            return file
    damaged = isinstance(huggingface_hub.try_to_load_from_cache(repository, _HUB_FILE, revision=revision), str)
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        path = huggingface_hub.hf_hub_download(
            repository, _HUB_FILE, revision=revision, token=False, force_download=damaged
        )
    except Exception as error:  # the hub raises its own errors, its HTTP client's and the system's
        raise FedleafError(
            f"Cannot download the weights of {backbone}. Check the connection to huggingface.co and *.hf.co, or "
            f"{_BY_FOLDER}."
        ) from error
    if not _is_whole(file := WeightFile.at(Path(path)), release):
        raise FedleafError(f"The weights of {backbone} arrived changed. Try again, or {_BY_FOLDER}.")
    return file


def from_folder(backbone: str, folder: Path) -> WeightFile:
    """The backbone's file, which must match the checksum beside it, if there is one."""
    path, checksum = _places(backbone, folder)
    if not path.is_file():
        raise FedleafError(f"{path} is missing. Fill the folder with `fedleaf weights` on a machine with internet.")
    file = WeightFile.at(path)
    if checksum.exists() and not checksum.read_bytes().startswith(file.sha256.encode()):
        raise FedleafError(
            f"{path} is damaged: it does not match {checksum.name}. Copy both again from the folder that "
            "`fedleaf weights` filled."
        )
    return file


def copy_to_folder(file: WeightFile, backbone: str, folder: Path) -> Path:
    """Copy weights into a folder, with a checksum that `sha256sum --check` reads. Returns the copy."""
    path, checksum = _places(backbone, folder)
    files.write_atomically(checksum, f"{file.sha256}  {path.name}\n".encode())
    files.write_atomically(path, file.path.read_bytes())
    return path


def _places(backbone: str, folder: Path) -> tuple[Path, Path]:
    return folder / f"{backbone}.safetensors", folder / f"{backbone}.sha256"


def _is_whole(file: WeightFile, release: Release | None) -> bool:
    """Whether a file has its pinned SHA-256, or without a pin the one by which the hub's cache names it."""
    if release:
        return file.sha256 == release.sha256
    name = file.path.readlink().name if file.path.is_symlink() else ""  # A second link leads to another kind of hash.
    return file.sha256 == name or not re.fullmatch("[0-9a-f]{64}", name)
