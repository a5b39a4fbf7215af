"""The photos that a lab leaves out of its counts once a peer has gone for good.

That peer's circle can never be summed again, so the others must form new ones. Totals over the same photos would then
differ by just the leaver's part. Each lab therefore stops counting a secret number of its photos, drawn at random.
"""

import secrets
from collections.abc import Collection, Sequence
from pathlib import Path

from fedleaf_common.storage import files

_FILE = "uncounted.json"
_LARGEST_SHARE = 1 / 3


class _Draw(files.Checksummed):
    """The digests of the `uncounted` photos, as drawn when the peers with the keys in `gone` had left."""

    gone: list[str]
    uncounted: list[str]


def uncounted(home: Path, photos: Sequence[str], gone: Collection[str]) -> set[str]:
    """Return the digests, among those of the `photos` that a lab could count, that it leaves out.

    They are drawn anew only when another peer has gone, since many draws would average out.
    """
    if not gone:
        return set()
    path = home / _FILE
    draw = files.load(_Draw, path) if path.exists() else None
    if draw is None or not set(gone) <= set(draw.gone):
        draw = _Draw(gone=sorted(gone), uncounted=_drawn(sorted(set(photos))))
        files.save(path, draw, secret=True)
    return set(draw.uncounted)


def _drawn(photos: Sequence[str]) -> list[str]:
    """From one photo up to the largest share, but never all. A small lab has two numbers to choose from too."""
    rng = secrets.SystemRandom()
    count = rng.randint(1, max(2, int(_LARGEST_SHARE * len(photos))))
    return rng.sample(photos, min(count, len(photos) - 1))
