"""What the labs of one sum agree on. Every key and signature of the sum depends on all of it."""

from collections import Counter
from collections.abc import Collection, Mapping

from pydantic import Field

from fedleaf_common.secure_sum import masks
from fedleaf_common.storage.files import Record
from fedleaf_common.updates import MAX_LAB_WEIGHT, MAX_LABS

MIN_LABS = 3
"""The fewest labs in a sum, unless every one of them allows two."""


class Offer(Record):
    """A lab's fresh public keys for one sum, the fewest labs it will be summed with, and the circle it is bound to.

    `run` is the digest of the settings that it was given: labs that were told to learn nothing would be no cover.
    `names_classes` is false for a lab with local heads, which has nothing to add to the filter of classes.
    """

    lab: str
    run: str
    sum_id: str
    weight: int = Field(ge=1, le=MAX_LAB_WEIGHT)
    min_labs: int = Field(ge=2, le=MAX_LABS)
    circle: tuple[str, ...]
    names_classes: bool
    channel_key: bytes = Field(min_length=32, max_length=32)
    mask_key: bytes = Field(min_length=32, max_length=32)
    signature: bytes = b""

    @property
    def statement(self) -> bytes:
        return b"fedleaf offer 1\0" + self.model_dump_json(exclude={"signature"}).encode()


def with_unsound_keys(offers: Mapping[str, Offer]) -> list[str]:
    """The labs that offer a key which gives no secret, or which is the same as another key of the sum."""
    keys = {lab: [masks.canonical(offer.channel_key), masks.canonical(offer.mask_key)] for lab, offer in offers.items()}
    uses = Counter(key for both in keys.values() for key in both)
    return [lab for lab, both in keys.items() if any(key is None or uses[key] > 1 for key in both)]


class Terms(Record):
    """What all labs of one masked sum agree on.

    `groups` names the labs that add to each array that is new in every sum. All add to those in `counts`.

    Counts change little from one sum to the next, so two totals over different labs would expose the difference. A lab
    therefore belongs to one lasting circle, and its counts carry a further mask that cancels only if its whole circle
    is in the sum. A lab in none of `circles` adds zeros.
    """

    offers: dict[str, Offer] = Field(min_length=2, max_length=MAX_LABS)
    groups: dict[str, tuple[str, ...]]
    counts: tuple[str, ...]
    circles: tuple[tuple[str, ...], ...]

    @property
    def floor(self) -> int:
        """The strictest lab's minimum holds for all."""
        return max(offer.min_labs for offer in self.offers.values())

    @property
    def threshold(self) -> int:
        """Over two thirds, the paper's bound for a server that lies and has labs on its side."""
        return max(self.floor, 2 * len(self.offers) // 3 + 1)

    def point(self, lab: str) -> int:
        """Where a lab's Shamir shares lie."""
        return list(self.offers).index(lab) + 1

    def adding_to(self, array: str) -> Collection[str]:
        """The labs that add to an array."""
        return self.offers if array in self.counts else self.groups[array]

    def circle_of(self, lab: str) -> tuple[str, ...]:
        """The circle that a lab's counts are summed with, or none."""
        return next((circle for circle in self.circles if lab in circle), ())

    def allows(self, survivors: Collection[str]) -> bool:
        """Whether a sum over these labs may be unmasked: no array's total may rest on fewer labs than the floor."""
        present = set(survivors)
        sizes = [len(present.intersection(labs)) for labs in self.groups.values()]
        enough = len(present) == len(survivors) >= self.threshold and not any(0 < n < self.floor for n in sizes)
        return enough and present <= self.offers.keys()

    def confirmed(self, survivors: Collection[str], signers: Collection[str]) -> bool:
        """The bytes that a lab signs to confirm the survivors.

        A lab that signs never gives the same answer to another sum.

        With enough signers behind each array, no combination of totals can be narrowed to fewer labs than the floor.
        """
        summed = [labs for labs in self.groups.values() if set(survivors).intersection(labs)]
        return len(signers) >= self.threshold and all(len(set(signers) & set(labs)) >= self.floor for labs in summed)

    def counted(self, survivors: Collection[str]) -> list[str]:
        """The labs whose counts are in the total. None are if a circle is broken: its mask then stays on."""
        present = set(survivors)
        touched = [circle for circle in self.circles if present.intersection(circle)]
        return sorted(lab for circle in touched for lab in circle) if all(map(present.issuperset, touched)) else []

    def statement(self, subject: str, survivors: Collection[str]) -> bytes:
        """What a lab signs to confirm who is in the sum. `subject` is the digest of the request that was answered."""
        return "\0".join(("fedleaf survivors 1", self.digest, subject, *sorted(survivors))).encode()
