"""A lab's private key, which is made in its home and never leaves it."""

from pathlib import Path

from fedleaf_common import identity
from fedleaf_common.errors import FedleafError
from fedleaf_common.storage import files

_KEY_FILE = "key.pem"


def lab_key(home: Path, *, replace: bool = False) -> identity.PrivateKey:
    """The lab's key, made on first use."""
    path = home / _KEY_FILE
    if replace or not path.exists():
        files.write_atomically(path, identity.private_pem(identity.new_key()).encode(), secret=True)
    try:
        return identity.load_private(files.read(path).decode())
    except ValueError as error:
        raise FedleafError(f"{path} is damaged. Delete it, and ask the coordinator for a new invite.") from error
