"""How fast each round learns. A federation and a lab alone follow the same schedule."""

import math

_LAST_PACE = 0.2


def held_out_rounds(rounds: int) -> int:
    """In a run that 0.1.0 or 0.2.0 began, the rounds before small labs train on their validation photos too."""
    return rounds - (rounds + 2) // 4


def lr_scale(number: int, rounds: int) -> float:
    """The factor on every learning rate in round `number` (from 1): a cosine that stays high enough to finish on."""
    return _LAST_PACE + (1 - _LAST_PACE) * (1 + math.cos(math.pi * (number - 1) / rounds)) / 2
