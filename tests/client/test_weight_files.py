"""Pinned and checked weights, with the hub's own cache layout and a stand-in for its download."""

import hashlib
from types import SimpleNamespace

import huggingface_hub
import pytest

from fedleaf_client.models import weight_files
from fedleaf_common.config.recipe import ECNN, built_in, load_recipe
from fedleaf_common.errors import FedleafError

WEIGHTS, PINNED, LATER = b"the weights", "a" * 40, "b" * 40


def sha256(content):
    return hashlib.sha256(content).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    repository, downloads = tmp_path / "hub" / "models--timm--net", []

    def store(commit, content, *, main=False):
        blob, link = repository / "blobs" / sha256(content), repository / "snapshots" / commit / "model.safetensors"
        for folder in (blob.parent, link.parent, repository / "refs"):
            folder.mkdir(parents=True, exist_ok=True)
        blob.write_bytes(content)
        link.unlink(missing_ok=True)
        link.symlink_to(blob)
        if main:
            (repository / "refs" / "main").write_text(commit)
        return link

    def download(repository, name, **options):
        downloads.append(options)
        main = options["revision"] == "main"
        return str(store(LATER if main else options["revision"], state.serves, main=main))

    state = SimpleNamespace(store=store, downloads=downloads, serves=WEIGHTS)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setitem(weight_files.RELEASES, "pinned", weight_files.Release(PINNED, sha256(WEIGHTS)))
    return state


def fetch(backbone="pinned"):
    return weight_files.from_hub(backbone, "timm/net")


def test_the_built_in_backbones_without_a_pin_are_the_two_that_the_manual_names():
    used = {backbone for name in built_in() for backbone in load_recipe(name).backbones}
    assert used - {ECNN, *weight_files.RELEASES} == {"densenet169.tv_in1k", "legacy_xception.tf_in1k"}


def test_the_pinned_revision_is_downloaded_once_without_a_token_though_a_later_one_is_cached(hub):
    hub.store(LATER, b"later weights", main=True)
    assert fetch().path.read_bytes() == fetch().path.read_bytes() == WEIGHTS
    assert hub.downloads == [{"revision": PINNED, "token": False, "force_download": False}]


def test_the_same_weights_from_another_commit_need_no_download(hub):
    link = hub.store(LATER, WEIGHTS, main=True)
    assert (fetch().path, hub.downloads) == (link, [])


@pytest.mark.parametrize("backbone", ["pinned", "unpinned"])
def test_a_damaged_download_is_fetched_again(hub, backbone):
    fetch(backbone).path.write_bytes(bytes(len(WEIGHTS)))
    assert fetch(backbone).path.read_bytes() == WEIGHTS
    assert [(options["force_download"], options["token"]) for options in hub.downloads] == [
        (False, False),
        (True, False),
    ]


def test_other_weights_than_the_pinned_ones_are_refused(hub):
    hub.serves = b"a proxy's page"
    with pytest.raises(FedleafError, match="arrived changed"):
        fetch()


def test_damage_in_a_folder_is_named_and_a_folder_without_checksums_opens(hub, tmp_path):
    path = weight_files.copy_to_folder(fetch(), "pinned", stick := tmp_path / "stick")
    assert weight_files.from_folder("pinned", stick).sha256 == sha256(WEIGHTS)
    path.write_bytes(b"the Weights")
    with pytest.raises(FedleafError, match=r"pinned\.safetensors is damaged"):
        weight_files.from_folder("pinned", stick)
    (stick / "pinned.sha256").unlink()
    assert weight_files.from_folder("pinned", stick).path == path
