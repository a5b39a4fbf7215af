"""Masks: ChaCha20 key streams, added to integer arrays modulo their width."""

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedleaf_common.arrays import Integers

_PROBE = X25519PrivateKey.generate()


def public_key(secret: bytes) -> bytes:
    """The X25519 public key of a secret."""
    return X25519PrivateKey.from_private_bytes(secret).public_key().public_bytes_raw()


def agree(secret: bytes, public: bytes) -> bytes:
    """The secret that two labs share, from one's secret and the other's public key."""
    return X25519PrivateKey.from_private_bytes(secret).exchange(X25519PublicKey.from_public_bytes(public))


def canonical(public: bytes) -> bytes | None:
    """A value that is equal for public keys that give the same shared secrets, or None for a key that gives none.

    X25519 ignores a key's top bit and its low-order part, so different bytes can spell one key.
    """
    try:
        return _PROBE.exchange(X25519PublicKey.from_public_bytes(public))
    except ValueError:
        return None


def derive(secret: bytes, *purpose: str) -> bytes:
    """A key that is used for this one purpose, and so needs no nonce."""
    return HKDF(hashes.SHA256(), 32, salt=None, info="\0".join(("fedleaf sum 1", *purpose)).encode()).derive(secret)


def apply_between(array: Integers, shared: bytes, lab: str, peer: str, *purpose: str) -> None:
    """Apply `lab`'s side of a mask that cancels with `peer`'s.

    The mask depends on both names. Otherwise a peer that copied a third lab's key would get the same mask as that lab,
    and the two could cancel within one contribution.
    """
    apply(array, derive(shared, *purpose, *sorted((lab, peer))), add=lab < peer)


def apply(array: Integers, key: bytes, *, add: bool) -> None:
    """Add the key's mask to a contiguous array in place, or subtract it."""
    stream = Cipher(algorithms.ChaCha20(key, bytes(16)), mode=None).encryptor().update(bytes(array.nbytes))
    mask = np.frombuffer(stream, array.dtype.newbyteorder("<")).reshape(array.shape)
    (np.add if add else np.subtract)(array, mask, out=array)
