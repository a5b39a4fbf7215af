"""Masks: ChaCha20 key streams, added to integer arrays modulo their width."""

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedleaf_common.arrays import Integers


def public_key(secret: bytes) -> bytes:
    return X25519PrivateKey.from_private_bytes(secret).public_key().public_bytes_raw()


def agree(secret: bytes, public: bytes) -> bytes:
    return X25519PrivateKey.from_private_bytes(secret).exchange(X25519PublicKey.from_public_bytes(public))


def derive(secret: bytes, *purpose: str) -> bytes:
    """A key that is used for this one purpose, and so needs no nonce."""
    return HKDF(hashes.SHA256(), 32, salt=None, info="\0".join(("fedleaf sum 1", *purpose)).encode()).derive(secret)


def apply(array: Integers, key: bytes, *, add: bool) -> None:
    """Add the key's mask to a contiguous array in place, or subtract it."""
    stream = Cipher(algorithms.ChaCha20(key, bytes(16)), mode=None).encryptor().update(bytes(array.nbytes))
    mask = np.frombuffer(stream, array.dtype.newbyteorder("<")).reshape(array.shape)
    (np.add if add else np.subtract)(array, mask, out=array)
