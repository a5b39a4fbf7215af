"""Flower's SuperLink as a child process that ends with its parent, however the parent ends."""

import os
import sys
import threading

from flwr.superlink.cli.flower_superlink import flower_superlink


def _end_with_stdin() -> None:
    sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=_end_with_stdin, daemon=True).start()
    flower_superlink()
