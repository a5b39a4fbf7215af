"""Options and behaviour that several commands have in common."""

import re
import shlex
import shutil
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from fedleaf_common.config.settings import Plan

Json = Annotated[bool, Option("--json", help="Print JSON.")]
Weights = Annotated[Path | None, Option(metavar="DIR", help="A folder from `fedleaf weights`, to download nothing.")]
RecipeName = Annotated[str | None, Option(metavar="NAME|FILE", help="The backbones and training settings.")]
Common = Annotated[
    str | None, Option(metavar="NAME|FILE|none", help="Members for every lab.  [default: if recipes differ]")
]
Config = Annotated[Path | None, Option(metavar="FILE", help="A TOML file of settings; options win.")]
Crop = Annotated[str | None, Option(metavar="NAME", help="The crop, spelt as the other labs spell it.")]
Rounds = Annotated[int | None, Option(metavar="N", help="Rounds to train.  [default: the recipe's]")]
Device = Annotated[str | None, Option(metavar="auto|cpu|cuda", help="What to train on.  [default: auto]")]
Seed = Annotated[int | None, Option(metavar="N", help=f"Seeds training.  [default: {Plan().seed}]")]
Alone = Annotated[bool | None, Option("--alone/--no-alone", help="Compare with training alone (default).")]
LocalHeads = Annotated[
    bool | None, Option("--local-heads/--name-anchors", help="Local heads keep class names unguessable, and gain less.")
]
LabFolders = Annotated[list[Path], Argument(help="Each lab's folder, or its table of photos and labels.")]
LabsPerSite = Annotated[int | None, Option(metavar="N", help="Deal each folder's photos to N labs.")]
Crops = Annotated[str | None, Option(metavar="A,B", help="Keep only these crops. A folder is named after its crop.")]
TrainPerClass = Annotated[int | None, Option(metavar="N", help="Use N photos of a class for each lab.")]
TestPerClass = Annotated[int | None, Option(metavar="N", help="Test on N photos of each class.")]
Partition = Annotated[str | None, Option(metavar="KIND", help="Deal them even, dirichlet, quantity or lacking.")]
Skew = Annotated[float | None, Option(metavar="X", help="Dirichlet's alpha, or the share of classes lacking.")]
Share = Annotated[float | None, Option(metavar="X", help="The share of labs that each round asks.")]
Dropouts = Annotated[float | None, Option(metavar="X", help="The chance that a lab fails to answer a round.")]
StrategyName = Annotated[
    str | None, Option(metavar="NAME", help="A Flower strategy that combines the updates, such as FedAdam.")
]
StrategyOptions = Annotated[
    list[str] | None, Option("--strategy-option", metavar="KEY=VALUE", help="Such as eta=0.003. Repeat the option.")
]
Epsilon = Annotated[float | None, Option(metavar="E", help="A differential-privacy budget for single photos.")]


def group(description: str) -> typer.Typer:
    """A group of commands with plain help and plain tracebacks."""
    return typer.Typer(
        help=description,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


def typed(*arguments: str | Path, anywhere: bool = False) -> str:
    """A command as the user can type it: `make demo` runs this program from a venv that is not on the path."""
    on_path = anywhere or shutil.which("fedleaf") or Path(sys.argv[0]).stem != "fedleaf"
    words = (word.as_posix() if isinstance(word, Path) else word for word in arguments)
    return " ".join(map(_quoted, ["fedleaf" if on_path else sys.argv[0], *words]))


def _quoted(word: str) -> str:
    """A word as a shell must be given it.

    Double quotes mean the same to sh, cmd.exe and PowerShell, so a command can be passed on to another system.
    Only a word that they do not protect is quoted for this system's shell alone.
    """
    if re.fullmatch(r"[\w./:+-]+", word):
        return word
    if sys.platform == "win32":
        # cmd.exe expands %NAME% even in quotes. A caret prevents that, and works only outside them.
        pieces = word.split("%") if word.count("%") > 1 else [word]
        return word if re.fullmatch(r"[\w.\\:+-]+", word) else "^%".join(f'"{piece}"' for piece in pieces)
    return shlex.quote(word) if re.search(r'["$`\\!]', word) else f'"{word}"'


@contextmanager
def resumable() -> Iterator[None]:
    """Stop in good order on Ctrl-C, and on the signal that systemd and Docker send."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        print("Stopped. Run the same command to go on from the last whole round.", file=sys.stderr)
        raise typer.Exit(130) from None
