"""`fedleaf server`: the coordinator's commands."""

import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.filesize import decimal
from typer import Argument, Option

from fedleaf.commands import consent, output
from fedleaf.commands.options import Json, RecipeName, Rounds, Seed, StrategyOptions, Weights, group, resumable, typed
from fedleaf_common.classes.class_list import read_class_list
from fedleaf_common.display import one_line
from fedleaf_common.errors import FedleafError
from fedleaf_common.lineage import Lineage
from fedleaf_common.progress import Progress
from fedleaf_common.reports import server_wording
from fedleaf_common.storage.sheets import csv_text

if TYPE_CHECKING:
    from fedleaf_server.deployment.folder import ServerFolder

app = group("Coordinate labs over the network.")

Folder = Annotated[Path, Argument(metavar="DIR", help="The server's folder.")]
LabName = Annotated[str, Argument(metavar="LAB", help="The lab's name.")]
_HOST = Option(metavar="NAME", help="The name or address at which labs reach this machine.")
_PORT = Option(metavar="N", help="The one port to open in the firewall.")
_PAGE_PORT = Option(metavar="N", min=0, max=65535, show_default=False, help="The status page's port.  [default: any]")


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
    """Invite a lab, or invite it again after it lost its key. Between runs, the invite carries the current model."""
    from fedleaf_server.deployment.handover import handover_for

    server = _open(folder)
    written = server.invite(lab, out, days, handover_for(server, lab))
    print(f"Send {out} to {lab} privately. It works once, until {written.expires:%Y-%m-%d %H:%M} UTC. There, run:")
    print(f"  {typed('client', 'join', out.name, '--photos', 'PHOTOS', '--home', 'fedleaf-home', anywhere=True)}")
    if written.handover:
        print(
            f"It carries the model of run {written.handover.number} ({decimal(out.stat().st_size)}), so the server "
            f"need not be running. To take part in a run that starts after that date, {lab} needs a new invite."
        )
    if lab in server.roster.read().keys:
        print(f"{lab} is enrolled already. Its present key works until this invite is used, or until you revoke it.")


@app.command()
def classes(
    folder: Folder,
    file: Annotated[Path | None, Argument(help="A CSV with the columns crop and class. It replaces the list.")] = None,
) -> None:
    """Publish the agreed class names, or print them. Joining labs check their own against them."""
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
    page_port: Annotated[int, _PAGE_PORT] = 0,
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
        output.show_server(service.start(_open(folder), options, listen, Progress(), page_port=page_port))
    print(f"Report: {folder / 'report.html'}")


@app.command()
def status(
    folder: Folder,
    as_json: Json = False,
    page: Annotated[bool, Option("--page", help="Serve it as a page that refreshes itself, until Ctrl-C.")] = False,
    page_port: Annotated[int, _PAGE_PORT] = 0,
) -> None:
    """Show the labs, the round, the summed scores, what is awaited, and what to do."""
    from fedleaf_server.deployment.summary import summarise

    if as_json and (page or page_port):
        raise FedleafError("Both --json and the page are asked for. Choose one.")
    server = _open(folder)
    results = summarise(server)
    if page or page_port:
        _serve_page(server, page_port)
    elif as_json:
        print(results.model_dump_json(indent=1))
    else:
        output.show_server(results)


@app.command()
def export(
    folder: Folder,
    out: Annotated[Path, Option(metavar="FILE", help="The model to write. Its card is written beside it.")],
    crop: Annotated[
        str | None, Option(metavar="NAME", help="A crop on the list of classes.  [default: its only one]")
    ] = None,
    weights: Weights = None,
) -> None:
    """Write the network's model of a crop, for someone who is no lab. It needs no photo."""
    from fedleaf_client.data.labels.lab_file import UNSPECIFIED
    from fedleaf_client.export import model_card
    from fedleaf_client.export.network_plan import of_crop, plan_for
    from fedleaf_server.deployment.export import agreed_classes, current_model

    server = _open(folder)
    shared = current_model(server)
    crop, listed = agreed_classes(server.class_list, crop)
    plan = plan_for(shared, crop or UNSPECIFIED, listed)
    model_card.require_replaceable(out)
    from fedleaf_client.export.network_model import export_alone  # PyTorch, which a refusal need not wait for.

    export_alone(plan, out, weights)
    run = shared.lineage.runs[-1].number
    print(one_line(f"Run {run} knows these classes {of_crop(plan.crop)}: {', '.join(plan.classes.values())}."))
    if lacking := [*plan.untrained.values(), *plan.numbered]:
        print(one_line(f"The model lacks {', '.join(lacking)}. If labs have photos of those, check the spelling."))
    output.say(f"Model: {out} ({decimal(out.stat().st_size)})\nCard: {model_card.card_path(out)}")
    print("Give out the card with it. Both name the labs, and neither can be recalled.")


@app.command()
def revoke(folder: Folder, lab: LabName) -> None:
    """Shut a lab out, at once."""
    with _open(folder).roster.edit() as roster:
        revoked = roster.revoke(lab)
    print(f"{revoked} is revoked. It keeps what it has received, and its earlier work stays in the backbones.")
    print(f"To delete that work too: {typed('server', 'withdraw', folder, revoked)}")


@app.command()
def withdraw(folder: Folder, lab: LabName, yes: consent.Yes = False) -> None:
    """Shut a lab out, and delete all weights that hold its work. This cannot be undone."""
    from fedleaf_common.secure_sum.terms import MIN_LABS
    from fedleaf_server.deployment import withdrawal
    from fedleaf_server.deployment.seasons import last_complete, runs_in

    server = _open(folder)
    lab = server.roster.read().named(lab)
    doomed = [run.number for run in withdrawal.runs_holding(server, lab)]
    parent = last_complete([run for run in runs_in(server.runs) if run.number not in doomed])
    origin = server_wording.starting_point(parent.lineage if parent else Lineage())
    deleted = f"the weights of {server_wording.runs_named(doomed)}" if doomed else "any weights that hold its work"
    consent.require(f"This shuts {lab} out, and deletes {deleted} for good.", yes=yes)
    done = withdrawal.withdraw(server, lab)
    print(server_wording.withdrawal(done))
    if any(last.erased for last in runs_in(server.runs)[-1:]):
        print(f"The next run starts from {origin}. Unless the server is running, start it with:")
        print(f"  {typed('server', 'start', folder)}")
        if len(server.roster.read().keys) < MIN_LABS:
            print("Fewer than three labs are left. Invite another, or let two join with --allow-two-labs.")
    if done.erased:
        print(f"{server_wording.NOT_RECALLED}\n{server_wording.AFTER_LEAVING}")


@app.command()
def renew(folder: Folder, host: Annotated[str | None, _HOST] = None, port: Annotated[int | None, _PORT] = None) -> None:
    """Renew the server's certificate, or move the server to another address."""
    server = _open(folder)
    before = server.site
    server.renew(host, port)
    print(f"The certificate is valid until {server.certificates.expires:%Y-%m-%d}, from the server's next start.")
    print("Labs need do nothing." if server.site == before else "Invite each lab again, to give it the new address.")


def _serve_page(server: "ServerFolder", port: int) -> None:
    from fedleaf_server.deployment import status_page

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), status_page.serving(server, port) as address:
        print(f"Open {address} in a browser. Ctrl-C stops it.", flush=True)
        while True:
            time.sleep(1)


def _open(folder: Path) -> "ServerFolder":
    from fedleaf_server.deployment.folder import ServerFolder

    return ServerFolder.open(folder)
