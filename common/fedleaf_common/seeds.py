"""Seeds that depend on what they are for, never on what ran before. That is why a resumed run repeats exactly."""

import hashlib


def derive_seed(*purpose: str | int) -> int:
    """A 63-bit seed from the run's seed and any labels, such as a lab, a member and a round."""
    return int.from_bytes(hashlib.sha256(repr(purpose).encode()).digest()[:8]) >> 1
