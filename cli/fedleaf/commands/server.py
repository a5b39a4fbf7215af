"""`fedleaf server`: the coordinator's commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from fedleaf.commands import output
from fedleaf.commands.options import Json, RecipeName, Rounds, Seed, StrategyOptions, group, resumable, typed
from fedleaf_common.classes.class_list import read_class_list
from fedleaf_common.progress import Progress
from fedleaf_common.storage.sheets import csv_text

if TYPE_CHECKING:
    from fedleaf_server.deployment.folder import ServerFolder

app = group("Coordinate labs over the network.")

Folder = Annotated[Path, Argument(metavar="DIR", help="The server's folder.")]
LabName = Annotated[str, Argument(metavar="LAB", help="The lab's name.")]
_HOST = Option(metavar="NAME", help="The name or address at which labs reach this machine.")
_PORT = Option(metavar="N", help="The one port to open in the firewall.")


@app.command()
def init(folder: Folder, host: Annotated[str, _HOST], port: Annotated[int, _PORT]) -> None:
    """Set up a server, with its own certificate authority."""
    from fedleaf_server.deployment.folder import ServerFolder

    server = ServerFolder(folder)
    server.create(host, port)
    print(f"The server for {server.site.address} is set up. Now invite each lab:")
    print(f"  {typed('server', 'invite', folder, 'north', '--out', 'north.invite')}")


@app.command()
def invite(
    folder: Folder,
    lab: LabName,
    out: Annotated[Path, Option(metavar="FILE", help="The invite to write.")],
    days: Annotated[float, Option(metavar="N", help="Days until it expires.")] = 14,
) -> None:
    """Invite a lab, or invite it again after it lost its key."""
    server = _open(folder)
    written = server.invite(lab, out, days)
    print(f"Send {out} to {lab} privately. It works once, until {written.expires:%Y-%m-%d %H:%M} UTC. There, run:")
    print(f"  {typed('client', 'join', out.name, '--photos', 'PHOTOS', '--home', 'fedleaf-home', anywhere=True)}")
    if lab in server.roster.read().keys:
        print(f"{lab} is enrolled already. Its present key works until this invite is used, or until you revoke it.")


@app.command()
def classes(
    folder: Folder,
    file: Annotated[Path | None, Argument(help="A CSV with the columns crop and class. It replaces the list.")] = None,
) -> None:
    """Publish the agreed class names, or print them. Joining labs are shown their near misses."""
    server = _open(folder)
    if file:
        server.publish(read_class_list(file))
    print(csv_text([["crop", "class"], *([c.crop or "", c.name] for c in server.class_list.classes)]), end="")


@app.command()
def start(
    folder: Folder,
    labs: Annotated[int | None, Option(metavar="N", help="Labs to wait for at first.  [default: all invited]")] = None,
    rounds: Rounds = None,
    recipe: RecipeName = None,
    seed: Seed = None,
    quorum: Annotated[int | None, Option(metavar="N", help="Labs in a round.  [default: half, at least 3]")] = None,
    deadline: Annotated[
        float | None, Option(metavar="SECONDS", help="A lab's time to work on a request.  [default: 3600]")
    ] = None,
    next_season: Annotated[bool, Option("--next-season", help="Start a new run from the last backbones.")] = False,
    start_over: Annotated[bool, Option("--start-over", help="Give up the unfinished run for a new one.")] = False,
    strategy: Annotated[
        str | None, Option(metavar="NAME", help="One of default, fedavg, fedavgm, fedadam, fedyogi, fedadagrad.")
    ] = None,
    strategy_options: StrategyOptions = None,
    listen: Annotated[str | None, Option(metavar="ADDRESS", help="Listen on this local address only.")] = None,
) -> None:
    """Run the federation until it is complete, or resume it."""
    with resumable():
        from fedleaf_server.deployment import service
        from fedleaf_server.deployment.seasons import StartOptions

        options = StartOptions(
            rounds=rounds,
            seed=seed,
            recipe=recipe,
            labs=labs,
            quorum=quorum,
            deadline=deadline,
            next_season=next_season,
            start_over=start_over,
            strategy=strategy,
            strategy_options=strategy_options or None,
        )
        output.show_server(service.start(_open(folder), options, listen, Progress()))
    print(f"Report: {folder / 'report.html'}")


@app.command()
def status(folder: Folder, as_json: Json = False) -> None:
    """Show the labs, the round, the summed scores and the bytes sent."""
    from fedleaf_server.deployment.summary import summarise

    results = summarise(_open(folder))
    if as_json:
        print(results.model_dump_json(indent=1))
    else:
        output.show_server(results)


@app.command()
def revoke(folder: Folder, lab: LabName) -> None:
    """Shut a lab out, at once."""
    with _open(folder).roster.edit() as roster:
        revoked = roster.revoke(lab)
    print(f"{revoked} is revoked. It keeps what it has received, and its earlier work stays in the backbones.")


@app.command()
def renew(folder: Folder, host: Annotated[str | None, _HOST] = None, port: Annotated[int | None, _PORT] = None) -> None:
    """Renew the server's certificate, or move the server to another address."""
    server = _open(folder)
    before = server.site
    server.renew(host, port)
    print(f"The certificate is valid until {server.certificates.expires:%Y-%m-%d}, from the server's next start.")
    print("Labs need do nothing." if server.site == before else "Invite each lab again, to give it the new address.")


def _open(folder: Path) -> "ServerFolder":
    from fedleaf_server.deployment.folder import ServerFolder

    return ServerFolder.open(folder)
