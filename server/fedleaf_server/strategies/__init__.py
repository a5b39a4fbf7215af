"""Strategies: how the server turns a round's updates into the next weights. `docs/strategies.md` is their manual."""

from fedleaf_server.strategies.choice import NAMED, chosen, needs_each_update, require_usable, usable
from fedleaf_server.strategies.state import describe

__all__ = ["NAMED", "chosen", "describe", "needs_each_update", "require_usable", "usable"]
