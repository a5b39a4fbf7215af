"""Shamir's sharing of 32-byte secrets, over the field of the Mersenne prime 2^521 - 1.

PyCryptodome's takes a field inversion for each share of each secret. Here one set of weights opens all of a sum's.
"""

import math
import secrets
from collections.abc import Mapping
from functools import lru_cache

SECRET_BYTES = 32
SHARE_BYTES = 66
_PRIME = 2**521 - 1


def split(secret: bytes, *, threshold: int, count: int) -> list[bytes]:
    """The shares at the points 1 to `count`. Any `threshold` of them give the secret, and fewer say nothing of it."""
    coefficients = [*(secrets.randbelow(_PRIME) for _ in range(threshold - 1)), int.from_bytes(secret)]
    shares = []
    for point in range(1, count + 1):
        value = 0
        for coefficient in coefficients:
            value = (value * point + coefficient) % _PRIME
        shares.append(value.to_bytes(SHARE_BYTES))
    return shares


def combine(shares: Mapping[int, bytes]) -> bytes:
    """The secret from shares keyed by point. Too few shares, or a false one, give unrelated bytes."""
    weighted = zip(_weights(tuple(shares)), shares.values(), strict=True)
    secret = sum(weight * int.from_bytes(share) for weight, share in weighted) % _PRIME
    return secret.to_bytes(SHARE_BYTES)[-SECRET_BYTES:]


@lru_cache(maxsize=8)
def _weights(points: tuple[int, ...]) -> list[int]:
    """Lagrange's basis polynomials at zero."""
    return [
        math.prod(p for p in points if p != own) * pow(math.prod(p - own for p in points if p != own), -1, _PRIME)
        for own in points
    ]
