"""`client join`: from an invite and a folder of photos to a model in the lab's home."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fedleaf_client.data import near_misses, snapshot
from fedleaf_client.data.dataset import Dataset, read_dataset
from fedleaf_client.data.labels.lab_file import UNSPECIFIED
from fedleaf_client.deployment import season
from fedleaf_client.deployment.admission import Backoff, UnreachableError, admit
from fedleaf_client.deployment.connection import Connection
from fedleaf_client.deployment.disclosure import disclosure
from fedleaf_client.deployment.home import Home
from fedleaf_client.deployment.sent_log import SentLog
from fedleaf_client.deployment.settings import LabSettings
from fedleaf_client.privacy.key import lab_key
from fedleaf_common import identity
from fedleaf_common.classes.names import normalise
from fedleaf_common.config.recipe import load_recipe
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_common.protocol.enrolment import Invite, LabStatus
from fedleaf_common.results import Results
from fedleaf_common.storage import files

_FIRST_CONTACT_S = 300
_LOOK_FOR_NEWS_S = 10
_MAX_INVITE_BYTES = 2**16


@dataclass(frozen=True)
class Joined:
    """What a lab has at the end of a run. `folder` is the run's own, inside the home."""

    results: Results
    folder: Path


def join(
    invite_file: Path,
    photos: Path,
    home: Home,
    given: Mapping[str, Any],
    progress: Progress,
    *,
    next_season: bool,
    wants_local_heads: Callable[[], bool] | None,
) -> Joined:
    """Take part in the server's run, or resume it. `wants_local_heads` asks the user, if there is one to ask."""
    invite = _read_invite(invite_file)
    home.require_usable(invite, photos)
    settings = home.settings(given)
    if settings.recipe:
        load_recipe(settings.recipe)
    unfinished = [run.folder for run in season.seasons_in(home.runs)[-1:] if not run.concluded]
    classes = snapshot.stored_classes(unfinished)
    dataset = read_dataset(photos, progress, name=invite.lab, crop=settings.crop, classes=classes)
    with home.claim():
        sent_openly = any(s.manifest and s.manifest.plan.epsilon is None for s in season.seasons_in(home.runs))
        for line in (*_overview(dataset, settings.crop), *disclosure(settings, sent_openly=sent_openly)):
            progress.note(line)
        if wants_local_heads and "local_heads" not in {*given, *home.membership.remembered}:
            settings = settings.model_copy(update={"local_heads": wants_local_heads()})
        home.remember(settings)
        connection = Connection(invite, lab_key(home.path))
        with connection.http:
            return _take_part(connection, invite, home, dataset, settings, progress, next_season=next_season)


def _take_part(
    connection: Connection,
    invite: Invite,
    home: Home,
    dataset: Dataset,
    settings: LabSettings,
    progress: Progress,
    *,
    next_season: bool,
) -> Joined:
    log = SentLog(home.path)
    seasons = season.seasons_in(home.runs)
    done = seasons[-1] if seasons and seasons[-1].concluded and not next_season else None
    backoff = Backoff(connection, progress, _patience_s(home, has_result=done is not None))
    status = None
    try:
        status = admit(connection, invite, home, backoff, log)
        while next_season and status.finished:
            time.sleep(_LOOK_FOR_NEWS_S)
            status = admit(connection, invite, home, backoff, log)
    except UnreachableError:
        if done is None:
            raise
        progress.note("The last run is complete. The server does not answer; to wait for a new run, add --next-season.")
    from fedleaf_client.deployment import participation  # PyTorch takes seconds to load: refusals come first.
    from fedleaf_client.deployment.agent import Agent

    current = season.season_for(home.runs, status.briefing) if status else done
    assert current is not None
    if status and not status.finished:
        _introduce(status, connection, progress)
        dataset = _check_names(dataset, connection, backoff, progress)
        app = participation.prepare(home, current, status, dataset, settings, progress)
        Agent(connection, backoff, status.briefing, app, log, progress, lambda: current.concluded).run()
    if not current.concluded:
        raise FedleafError(
            f"The server counts this lab as finished, but {current.folder} holds no result. "
            "Restore it from a copy, or add --next-season to wait for the next run."
        )
    return Joined(participation.publish(home, current, progress), current.folder)


def _patience_s(home: Home, *, has_result: bool) -> float | None:
    """How long to wait for a silent server. A lab that has enrolled knows that the address is right, and waits on."""
    if has_result:
        return _LOOK_FOR_NEWS_S
    return None if home.membership.lab else _FIRST_CONTACT_S


def _read_invite(path: Path) -> Invite:
    if not path.is_file():
        raise FedleafError(f"There is no invite at {path}. Check the path of the file that the coordinator sent.")
    if path.stat().st_size > _MAX_INVITE_BYTES:
        raise FedleafError(f"{path} is too large to be an invite. Give the file that the coordinator sent.")
    return files.parse(Invite, path.read_bytes(), path, remedy="Ask the coordinator for the invite again, as a file.")


def _overview(dataset: Dataset, crop: str | None) -> list[str]:
    crops = sorted({leaf_class.crop for leaf_class in dataset.classes})
    labels = ", ".join(leaf_class.label for leaf_class in dataset.classes)
    lines = [f"{dataset.name}: crop {', '.join(crops)}; {len(dataset.photos)} photos", f"  Classes: {labels}"]
    if crop and normalise(crop) not in map(normalise, crops):
        lines.append(f"  The crop {crop} is not used: lab.toml or the folders' names come first.")
    if UNSPECIFIED in crops:
        lines.append("  Without --crop, these classes match only those of other labs that give no crop.")
    return [*lines, *(f"  {note}" for note in dataset.remarks)]


def _check_names(dataset: Dataset, connection: Connection, backoff: Backoff, progress: Progress) -> Dataset:
    """The dataset, with notes on its class names. None stops the lab, or a server could test names by who leaves."""
    agreed = backoff.call(connection.class_list).classes
    lines = [*near_misses.within(dataset), *near_misses.against(dataset, agreed)]
    for line in lines:
        progress.note(f"Check the names: {line}")
    if lines:
        progress.note("Names are fixed once the rounds begin. To change one, stop with Ctrl-C and join again.")
    return replace(dataset, name_notes=tuple(lines))


def _introduce(status: LabStatus, connection: Connection, progress: Progress) -> None:
    key = identity.fingerprint(identity.public_pem(connection.key))
    progress.note(f"Enrolled at {connection.address} as {status.lab}, with key {key}.")
