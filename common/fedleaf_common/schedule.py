"""How fast each round learns. A federation and a lab alone follow the same schedule."""

import math

_LAST_PACE = 0.2
_FULL_PACE = (2.5, 0.7)
_CAREFUL_PACE = (1.8, 0.5)


def held_out_rounds(rounds: int) -> int:
    """In a run that 0.1.0 or 0.2.0 began, the rounds before small labs train on their validation photos too."""
    return rounds - (rounds + 2) // 4


def lr_scale(number: int, rounds: int) -> float:
    """The factor on every learning rate in round `number` (from 1): a cosine that stays high enough to finish on."""
    return _LAST_PACE + (1 - _LAST_PACE) * (1 + math.cos(math.pi * (number - 1) / rounds)) / 2


def solved_pace(number: int, rounds: int, *, most_labs: bool = True) -> tuple[float, float]:
    """The server's step and momentum for a solved member, in round `number` (from 1).

    They overshoot where all labs agree, and a plain mean in the last round takes that back. A round without
    `most_labs` is a noisy one, and gets less of both.
    """
    if number == rounds:
        return 1.0, 0.0
    return _FULL_PACE if most_labs else _CAREFUL_PACE


def solved_steps(rounds: int) -> float:
    """How many plain steps a solved member's rounds add up to, in a direction that they never finish fitting."""
    velocity = 0.0
    total = 0.0
    for number in range(1, rounds + 1):
        step, momentum = solved_pace(number, rounds)
        velocity = step + momentum * velocity
        total += velocity
    return total
