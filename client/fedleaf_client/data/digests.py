"""A photo's digest as a source of fixed random draws. Each use reads other digits, so that the draws are independent.

Stored runs depend on these choices.
"""


def split_position(digest: str) -> float:
    """A place from 0 to 1, which decides a group's side."""
    return int(digest[:8], 16) / 16**8


def first_view(digest: str) -> int:
    """The number, before it wraps round, of the view that a photo shows in its first pass."""
    return int(digest[8:12], 16)


def representative_order(digest: str) -> str:
    """The sort key by which a group picks the digest that stands for it. A large group then favours no side."""
    return digest[16:]


def shuffled_order(digest: str) -> str:
    """A sort key that puts photos in a fixed random order."""
    return digest[::-1]
