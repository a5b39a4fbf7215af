"""Asking the user, where there is one to ask."""

import sys
from typing import Annotated

import typer

from fedleaf_common.display import visible
from fedleaf_common.errors import FedleafError

Yes = Annotated[bool, typer.Option("--yes", help="Do not ask first.")]


def can_ask() -> bool:
    """Return whether the command runs in a terminal."""
    return sys.stdin.isatty() and sys.stderr.isatty()


def confirm(question: str) -> bool:
    """Return the user's answer to a question, which is no unless they say yes."""
    return typer.confirm(visible(question), default=False, err=True)


def require(consequence: str, *, yes: bool) -> None:
    """Say what a command is about to do for good. In a terminal, and without --yes, go on only if the user agrees."""
    print(visible(consequence), file=sys.stderr)
    if not yes and can_ask() and not confirm("Go on?"):
        raise FedleafError("Nothing was changed.")
