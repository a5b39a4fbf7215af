"""The sum of one round's updates. Each update's form is checked; its values are only ever seen in the sum."""

from collections.abc import Mapping

import numpy as np

from fedleaf_common import names
from fedleaf_common.arrays import Integers
from fedleaf_common.messages import Failure, LabError, Pin, Update, expect


class RoundSum:
    def __init__(self, pins: Mapping[str, Pin], lab_weights: Mapping[str, int]) -> None:
        self._digests = {name: pin.digest for name, pin in pins.items()}
        self._lab_weights = lab_weights
        self.weight = 0
        self.changes = {name: np.zeros(pin.length, np.int16) for name, pin in pins.items()}
        self.energies = np.zeros(len(pins), np.int64)
        self.trained = np.zeros(names.SKETCH_SLOTS, np.int16)
        self.validation = np.zeros(2, np.int64)

    def add(self, lab: str, update: Update) -> None:
        """Add all of an update, or raise LabError and add none of it."""
        if update.pins != self._digests:
            raise LabError(Failure.OTHER_BACKBONE)
        if update.changes.keys() != self.changes.keys():
            raise LabError(Failure.MALFORMED)
        pairs: list[tuple[Integers, Integers]] = [(total, update.changes[name]) for name, total in self.changes.items()]
        pairs += [
            (self.energies, update.energies),
            (self.trained, update.trained),
            (self.validation, update.validation),
        ]
        for total, part in pairs:
            expect(part, total.dtype.type, *total.shape)
        for total, part in pairs:
            total += part
        self.weight += self._lab_weights[lab]
