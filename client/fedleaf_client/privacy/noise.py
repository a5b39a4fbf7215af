"""Randomness from the operating system. No seed, the run's or a library's, has any say in it."""

import math
import secrets

import numpy as np
from scipy.special import ndtri

from fedleaf_common.arrays import Floats

_DRAWS = 4


def uniform(*shape: int) -> Floats:
    """Strictly between 0 and 1."""
    bits = np.frombuffer(secrets.token_bytes(8 * math.prod(shape)), np.uint64) >> np.uint64(12)
    return np.asarray((bits + 0.5) / 2**52).reshape(shape)


def gaussian(deviation: float, *shape: int) -> Floats:
    """Gaussian noise from the operating system's generator.

    Each value is a sum of four draws, as in Opacus's secure mode, against attacks on the gaps between floats.
    """
    return np.asarray(ndtri(uniform(_DRAWS, *shape)).sum(0) * deviation / math.sqrt(_DRAWS))
