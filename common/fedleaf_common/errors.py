"""The errors that users see."""

_FOR_CALLER = "fedleaf_for_caller"


class FedleafError(Exception):
    """A problem that the user can fix. The message names the cause, then the next step."""


def mark_for_caller(error: Exception, place: str) -> None:
    """Note where a user's own code raised an error, so that a lab passes it on and does not turn it into a code."""
    error.add_note(place)
    setattr(error, _FOR_CALLER, True)


def is_for_caller(error: Exception) -> bool:
    """Return whether `mark_for_caller` has marked an error."""
    return hasattr(error, _FOR_CALLER)
