"""Other labs' test photos, which only a simulation can show to a lab's models."""

from collections import Counter
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple, Self

from fedleaf_client.data.dataset import Dataset, LeafClass, Photo
from fedleaf_common.classes.names import normalise


class Case(NamedTuple):
    """A test photo with its class's `key` and its crop, as all labs know them. `copy` tells identical files apart."""

    digest: str
    key: str
    crop: str
    copy: int


@dataclass(frozen=True)
class TestSet:
    """Test photos, and the `labs` that have exactly these. It goes by the first one's name."""

    labs: tuple[str, ...]
    cases: Mapping[Case, Photo]

    @classmethod
    def of(cls, lab: Dataset) -> Self:
        """A lab's own test set."""
        copies: Counter[tuple[str, str]] = Counter()
        crops = [normalise(leaf_class.crop) for leaf_class in lab.classes]
        cases = {}
        for photo in lab.on("test"):
            key = lab.classes[photo.label].key
            cases[Case(photo.digest, key, crops[photo.label], copies[photo.digest, key])] = photo
            copies[photo.digest, key] += 1
        return cls((lab.name,), cases)

    @property
    def name(self) -> str:
        """The name of its first lab."""
        return self.labs[0]

    def of_crops(self, crops: Set[str]) -> dict[Case, Photo]:
        """Its photos of some crops, which `crops_of` names."""
        return {case: photo for case, photo in self.cases.items() if case.crop in crops}


@dataclass(frozen=True)
class SimulatedDataset(Dataset):
    """A lab in a simulation. It sees the `test_sets` of all the run's labs, and those of the labs that are held out."""

    test_sets: tuple[TestSet, ...] = ()
    hold_out: tuple[TestSet, ...] = ()


def crops_of(classes: Sequence[LeafClass]) -> set[str]:
    """The crops of some classes, as a `Case` spells them."""
    return {normalise(leaf_class.crop) for leaf_class in classes}


def distinct_test_sets(labs: Sequence[Dataset]) -> tuple[TestSet, ...]:
    """The labs' test sets. One that several labs share is listed once."""
    sharing: dict[frozenset[Case], list[TestSet]] = {}
    for own in map(TestSet.of, labs):
        if own.cases:
            sharing.setdefault(frozenset(own.cases), []).append(own)
    return tuple(TestSet(tuple(own.name for own in same), same[0].cases) for same in sharing.values())
