"""The error that users see."""


class FedleafError(Exception):
    """A problem that the user can fix. The message names the cause, then the next step."""
