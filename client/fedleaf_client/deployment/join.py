"""`client join`: from an invite and a folder of photos to a model in the lab's home."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from fedleaf_client.data import snapshot
from fedleaf_client.data.dataset import Dataset, read_dataset
from fedleaf_client.data.labels.lab_file import UNSPECIFIED
from fedleaf_client.deployment import season
from fedleaf_client.deployment.admission import Backoff, UnreachableError, admit, calling_in, read_invite
from fedleaf_client.deployment.agreed import Confirm, NameCheck
from fedleaf_client.deployment.connection import Connection
from fedleaf_client.deployment.disclosure import disclosure
from fedleaf_client.deployment.home import Home
from fedleaf_client.deployment.season import Season
from fedleaf_client.deployment.sent_log import SentLog
from fedleaf_client.deployment.settings import LabSettings
from fedleaf_client.privacy.key import lab_key
from fedleaf_common import identity
from fedleaf_common.classes.class_list import AgreedClass
from fedleaf_common.classes.names import normalise
from fedleaf_common.config.recipe import load_recipe
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_common.protocol import enrolment
from fedleaf_common.protocol.enrolment import Handover, Invite, LabStatus
from fedleaf_common.reports.wording import crops_named
from fedleaf_common.results import Results

_FIRST_CONTACT_S = 300
_LOOK_FOR_NEWS_S = 10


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
    confirm: Confirm | None,
) -> Joined:
    """Take part in the server's run, or resume it. `confirm` asks the user, if there is one to ask."""
    invite = read_invite(invite_file)
    home.require_usable(invite, photos)
    settings = home.settings(given)
    if settings.recipe:
        load_recipe(settings.recipe)
    unfinished = [run.folder for run in season.seasons_in(home.runs)[-1:] if not run.concluded]
    classes = snapshot.stored_classes(unfinished)
    read = partial(read_dataset, photos, progress, name=invite.lab, crop=settings.crop, classes=classes)
    dataset = read()
    with home.claim():
        sent_openly = any(s.manifest and s.manifest.plan.epsilon is None for s in season.seasons_in(home.runs))
        for line in (*_overview(dataset, settings.crop), *disclosure(settings, sent_openly=sent_openly)):
            progress.note(line)
        if confirm and "local_heads" not in {*given, *home.membership.remembered}:
            settings = settings.model_copy(update={"local_heads": confirm("Use local heads instead?")})
        home.remember(settings)
        connection = Connection(invite, lab_key(home.path))
        with connection.http:
            names = NameCheck(home, confirm, progress)
            member = _Member(connection, invite, home, dataset, read, settings, names, progress)
            return member.take_part(next_season=next_season)


@dataclass(frozen=True)
class _Member:
    """A lab during one `client join`. PyTorch takes seconds to load, so it is imported only after any refusal."""

    connection: Connection
    invite: Invite
    home: Home
    dataset: Dataset
    read: Callable[..., Dataset]
    settings: LabSettings
    names: NameCheck
    progress: Progress

    def take_part(self, *, next_season: bool) -> Joined:
        """Make the model that the invite carries, if any, then join the server's run, if it has one for this lab."""
        if handover := self._handover():
            self._make_from(handover)
        current = None
        while current is None:
            current = self._join_run(next_season=next_season)
        if not current.concluded:
            raise FedleafError(
                f"The server counts this lab as finished, but {current.folder} holds no result. "
                "Restore it from a copy, ask for a new invite, or add --next-season to wait for the next run."
            )
        from fedleaf_client.deployment import participation

        return Joined(participation.publish(self.home, current, self.progress), current.folder)

    def _dataset_for(self, run: Season, agreed: Sequence[AgreedClass], *, begun: bool) -> Dataset:
        """The lab's photos for a run. One that has begun keeps its labels, whatever a review has decided since."""
        dataset = self.dataset
        if begun and run.manifest and not snapshot.has_decisions_of(run.folder, dataset):
            self.progress.note("This run keeps the labels that it began with. Later decisions wait for the next.")
            dataset = self.read(decisions=snapshot.stored_decisions(run.folder))
        return self.names.apply(dataset, agreed, run, begun=begun)

    def _handover(self) -> Handover | None:
        """The model in the invite, unless the lab has made it already or the server has moved on."""
        handover = self.invite.handover
        if handover is None or handover.protocol != enrolment.PROTOCOL:
            return None
        if handover.number < self.home.membership.last_run:
            return None
        if season.season_for(self.home.runs, handover.briefing).concluded:
            return None
        with suppress(UnreachableError):
            status = self._admit(Backoff(self.connection, self.progress, 0))
            return handover if status.briefing == handover.briefing else None
        if self.invite.expires < datetime.now(UTC) and not self.home.has_used(self.invite):
            raise FedleafError("This invite has expired. Ask the coordinator for a new invite.")
        return handover

    def _make_from(self, handover: Handover) -> None:
        self.progress.note(f"Run {handover.number} is complete. The invite carries its model, so no server is needed.")
        self.home.belong_to(self.invite, run=handover.number)
        current = season.season_for(self.home.runs, handover.briefing)
        dataset = self._dataset_for(current, handover.class_list.classes, begun=current.has_trained)
        from fedleaf_client.deployment import participation

        participation.make_from(handover, self.home, current, dataset, self.settings, self.progress)

    def _join_run(self, *, next_season: bool) -> Season | None:
        """The run that the lab ends with, or None if a withdrawal has put another in its place."""
        seasons = season.seasons_in(self.home.runs)
        done = seasons[-1] if seasons and seasons[-1].concluded and not next_season else None
        backoff = Backoff(self.connection, self.progress, _patience_s(self.home, has_result=done is not None))
        try:
            status = self._await_next_run(backoff) if next_season else self._admit(backoff)
        except UnreachableError:
            if done is None:
                raise
            self.progress.note(
                "The last run is complete, and the server is off. To wait for a new run, add --next-season."
            )
            return done
        current = season.season_for(self.home.runs, status.briefing)
        return current if status.finished or self._answer(status, current, backoff) else None

    def _admit(self, backoff: Backoff) -> LabStatus:
        return admit(self.connection, self.invite, self.home, backoff, SentLog(self.home.path))

    def _await_next_run(self, backoff: Backoff) -> LabStatus:
        usual = backoff.advice
        backoff.advice = "It is off between runs. Waiting for the coordinator to start the next."
        while (status := self._admit(backoff)).finished:
            time.sleep(_LOOK_FOR_NEWS_S)
        backoff.advice = usual
        return status

    def _answer(self, status: LabStatus, current: Season, backoff: Backoff) -> bool:
        """Get ready and answer a run's requests. Returns False if a withdrawal erased the run meanwhile."""
        key = identity.fingerprint(identity.public_pem(self.connection.key))
        self.progress.note(f"Enrolled at {self.connection.address} as {status.lab}, with key {key}.")
        with calling_in(self.connection):
            agreed = backoff.call(self.connection.class_list).classes
            dataset = self._dataset_for(current, agreed, begun=status.begun or current.has_trained)
            from fedleaf_client.deployment import participation
            from fedleaf_client.deployment.agent import Agent, RunErasedError

            app = participation.prepare(self.home, current, status, dataset, self.settings, self.progress)
        log = SentLog(self.home.path)
        try:
            Agent(self.connection, backoff, status.briefing, app, log, self.progress, lambda: current.concluded).run()
        except RunErasedError:
            self.progress.warn("A lab has withdrawn, so the server has deleted this run's weights. Joining the next.")
            return False
        return True


def _patience_s(home: Home, *, has_result: bool) -> float | None:
    """How long to wait for a silent server. A lab that has enrolled knows that the address is right, and waits on."""
    if has_result:
        return _LOOK_FOR_NEWS_S
    return None if home.membership.lab else _FIRST_CONTACT_S


def _overview(dataset: Dataset, crop: str | None) -> list[str]:
    crops = sorted({leaf_class.crop for leaf_class in dataset.classes})
    labels = ", ".join(leaf_class.label for leaf_class in dataset.classes)
    named = f"crop {crops_named(crops)}" if crops_named(crops) else "no crop named"
    lines = [f"{dataset.name}: {named}; {len(dataset.photos)} photos", f"  Classes: {labels}"]
    if crop and normalise(crop) not in map(normalise, crops):
        lines.append(f"  The crop {crop} is not used: lab.toml or the folders' names come first.")
    if UNSPECIFIED in crops:
        lines.append("  Without --crop, these classes match only those of other labs that give no crop.")
    return [*lines, *(f"  {note}" for note in dataset.remarks)]
