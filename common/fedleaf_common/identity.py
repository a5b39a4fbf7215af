"""A lab's lasting key, which proves who it is to the server and to its peers."""

import hashlib

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

PrivateKey = ec.EllipticCurvePrivateKey
"""P-256, since Flower takes no Ed25519 key."""

_ECDSA = ec.ECDSA(hashes.SHA256())


def new_key() -> PrivateKey:
    """A new private key for a lab."""
    return ec.generate_private_key(ec.SECP256R1())


def private_pem(key: PrivateKey) -> str:
    """A private key as text."""
    encoding = serialization.Encoding.PEM
    form = serialization.PrivateFormat.PKCS8
    return key.private_bytes(encoding, form, serialization.NoEncryption()).decode()


def load_private(pem: str) -> PrivateKey:
    """The private key in a text."""
    key = serialization.load_pem_private_key(pem.encode(), None)
    if not isinstance(key, PrivateKey):
        raise ValueError("not an elliptic-curve key")
    return key


def public_pem(key: PrivateKey) -> str:
    """The public half of a key, as text."""
    return _pem(key.public_key())


def fingerprint(pem: str) -> str:
    """128 bits of a public key's or certificate's hash, grouped for reading aloud."""
    return hashlib.sha256(pem.encode()).digest()[:16].hex("-", 2)


def sign(key: PrivateKey, data: bytes) -> bytes:
    """A lab's signature of some bytes."""
    return key.sign(data, _ECDSA)


def verifies(pem: str, data: bytes, signature: bytes) -> bool:
    """False for a wrong signature, and for a key that is of another kind or not spelt as `public_pem` spells it."""
    try:
        key = serialization.load_pem_public_key(pem.encode())
        if (
            not isinstance(key, ec.EllipticCurvePublicKey)
            or not isinstance(key.curve, ec.SECP256R1)
            or _pem(key) != pem
        ):
            return False
        key.verify(signature, data, _ECDSA)
    except (InvalidSignature, UnsupportedAlgorithm, ValueError):
        return False
    return True


def _pem(key: ec.EllipticCurvePublicKey) -> str:
    return key.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo).decode()
