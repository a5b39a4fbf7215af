"""`fedleaf client`: a lab's commands."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fedleaf.commands import consent, output
from fedleaf.commands.options import (
    Alone,
    Config,
    Crop,
    Device,
    Epsilon,
    LocalHeads,
    RecipeName,
    Weights,
    group,
    resumable,
)
from fedleaf_common.config.settings import given_settings
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_common.reports.server_wording import NOT_RECALLED

app = group("Take part in a federation as a lab.")

HomeFolder = Annotated[Path, Argument(metavar="HOME", help="The lab's --home.")]


@app.command()
def join(
    invite: Annotated[Path, Argument(help="The file from the coordinator.")],
    photos: Annotated[Path, Option("--photos", metavar="PHOTOS", help="The lab's folder, or its table of labels.")],
    home: Annotated[Path, Option(metavar="DIR", help="For the lab's key, models and reports. Keep it.")],
    crop: Crop = None,
    recipe: RecipeName = None,
    local_heads: LocalHeads = None,
    epsilon: Epsilon = None,
    no_epsilon: Annotated[bool, Option("--no-epsilon", help="Give up the budget that this home remembers.")] = False,
    allow_two_labs: Annotated[bool | None, Option("--allow-two-labs", help="Accept sums with one other lab.")] = None,
    only_trusted_peers: Annotated[
        bool | None, Option("--only-trusted-peers/--pin-new-peers", help="Accept no peer before `client trust`.")
    ] = None,
    all_classes: Annotated[
        bool | None, Option("--all-classes/--own-classes", help="Also learn the agreed classes that this lab lacks.")
    ] = None,
    own_names: Annotated[
        bool | None, Option("--own-names", help="Train even if no class is on the agreed list.")
    ] = None,
    next_season: Annotated[bool, Option("--next-season", help="Wait for a new run if the last is complete.")] = False,
    alone: Alone = None,
    weights: Weights = None,
    device: Device = None,
    config: Config = None,
) -> None:
    """Join the server's run, or resume it, and end with a model."""
    if no_epsilon and epsilon is not None:
        raise FedleafError("Both --epsilon and --no-epsilon are given. Choose one.")
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # Spinning threads would starve the machine's other work.
    with resumable():
        from fedleaf_client.deployment.home import Home
        from fedleaf_client.deployment.join import join
        from fedleaf_client.deployment.settings import LabSettings

        given = given_settings(
            LabSettings,
            config,
            crop=crop,
            recipe=recipe,
            local_heads=local_heads,
            epsilon=epsilon,
            allow_two_labs=allow_two_labs,
            only_trusted_peers=only_trusted_peers,
            all_classes=all_classes,
            own_names=own_names,
            alone=alone,
            weights=weights,
            device=device,
        )
        if no_epsilon:
            given["epsilon"] = None
        confirm = consent.confirm if consent.can_ask() else None
        joined = join(invite, photos, Home(home), given, Progress(), next_season=next_season, confirm=confirm)
    output.show_lab(joined.results, home, joined.folder)


@app.command()
def leave(
    home: HomeFolder,
    invite: Annotated[
        Path | None, Option(metavar="FILE", help="The lab's invite, if the home lacks the server's address.")
    ] = None,
    wait: Annotated[bool, Option("--wait", help="Keep trying until the server runs.")] = False,
    yes: consent.Yes = False,
) -> None:
    """Leave the federation, and have the server delete all weights that hold this lab's work."""
    from fedleaf_client.deployment import leaving
    from fedleaf_client.deployment.home import Home

    opened = Home.open(home)
    contact = leaving.contact_of(opened, invite)
    consent.require(
        f"This withdraws {contact.lab} for good. The server deletes all weights that hold its work, and the other labs "
        "must train again.",
        yes=yes,
    )
    leaving.leave(opened, contact, Progress(), wait=wait)
    output.say(f"{contact.lab} has withdrawn. The server deletes its work now, and {home} stays as it is.")
    print(NOT_RECALLED)


@app.command()
def peers(home: HomeFolder) -> None:
    """Show this lab's key fingerprint and its peers', to compare by phone."""
    from fedleaf_client.deployment.home import Home
    from fedleaf_client.privacy.key import lab_key
    from fedleaf_common import identity

    opened = Home.open(home)
    known = opened.peers.read()
    keys = [(opened.membership.lab or "", identity.public_pem(lab_key(home)), "this lab")]
    keys += [(lab, key, "shut out" if key in known.gone else "pinned") for lab, key in known.pinned.items()]
    keys += [(lab, key, "not accepted") for lab, key in known.waiting.items()]
    output.table(["Lab", "Fingerprint", "State"], [[lab, identity.fingerprint(key), state] for lab, key, state in keys])


@app.command()
def trust(
    home: HomeFolder,
    lab: Annotated[str, Argument(help="The peer's name.")],
    fingerprint: Annotated[str, Argument(help="As that lab reads it from its own `client peers`.")],
) -> None:
    """Accept a peer's new key."""
    from fedleaf_client.deployment.home import Home

    print(f"The key of {Home.open(home).peers.trust(lab, fingerprint)} is pinned.")
