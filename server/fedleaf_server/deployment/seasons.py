"""The server's runs, one folder each: which one `start` goes on with, and what a new one starts from."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fedleaf_common.config.preprocessing import Custom
from fedleaf_common.config.recipe import Recipe, load_recipe
from fedleaf_common.config.settings import Plan
from fedleaf_common.config.user_files import validate
from fedleaf_common.errors import FedleafError
from fedleaf_common.lineage import Generation, Lineage
from fedleaf_common.protocol.enrolment import Announcement, RunConfig
from fedleaf_common.storage import files, run_manifest
from fedleaf_server import checkpoint, strategies
from fedleaf_server.checkpoint import Checkpoint, History
from fedleaf_server.federation import SUMS_FOLDER
from fedleaf_server.labs.presence import QuorumPolicy

HISTORY_FILE = "history.json"
"""Takes the place of the checkpoint in a run whose weights a withdrawal has deleted."""


class Manifest(files.Stored):
    """A server run's settings. `briefing` goes to the labs; the rest is the server's own business.

    `ancestry` is the lineage of the weights that it starts from. Manifests before format 3 have none.
    """

    format: int = 3
    briefing: RunConfig
    rules: QuorumPolicy
    started_over: bool = False
    strategy: str | None = None
    strategy_options: dict[str, float] = {}
    ancestry: Lineage | None = None


@dataclass(frozen=True)
class StartOptions:
    """The options of `start`. None keeps what the last run had, except `labs` and `quorum` in a new one."""

    rounds: int | None = None
    seed: int | None = None
    recipe: str | None = None
    labs: int | None = None
    quorum: int | None = None
    deadline: float | None = None
    next_season: bool = False
    start_over: bool = False
    strategy: str | None = None
    strategy_options: Sequence[str] | None = None


@dataclass(frozen=True)
class Run:
    """One of the server's runs."""

    folder: Path
    manifest: Manifest

    @property
    def number(self) -> int:
        """Its place among the server's runs, from 1."""
        return int(self.folder.name)

    @property
    def plan(self) -> Plan:
        """The settings that decide its result, beside the recipe."""
        manifest = self.manifest
        return Plan(
            rounds=manifest.briefing.rounds,
            seed=manifest.briefing.seed,
            strategy=manifest.strategy,
            strategy_options=manifest.strategy_options,
        )

    @property
    def history(self) -> History:
        """Its record, as now stored."""
        return files.load(History, self.folder / HISTORY_FILE) if self.erased else checkpoint.read_history(self.folder)

    @property
    def erased(self) -> bool:
        """Whether a withdrawal has deleted its weights."""
        return (self.folder / HISTORY_FILE).exists()

    @property
    def ancestry(self) -> Lineage:
        """The lineage of the weights that it started from.

        Where its manifest has none, those were the weights of the last complete run before it. A missing folder may
        have been that run's.
        """
        if self.manifest.ancestry is not None:
            return self.manifest.ancestry
        if not self.manifest.briefing.continued:
            return Lineage()
        runs = {run.number: run for run in runs_in(self.folder.parent)}
        number = self.number - 1
        while number in runs and not runs[number].over:
            number -= 1
        return runs[number].lineage if number in runs else Lineage(whole=False)

    @property
    def lineage(self) -> Lineage:
        """The lineage of its weights as they now stand."""
        return self.ancestry.followed_by(Generation(number=self.number, work=self.history.work))

    @property
    def announcement(self) -> Announcement:
        """What labs are told of it."""
        erased = tuple(run.manifest.briefing.run_id for run in runs_in(self.folder.parent) if run.erased)
        return Announcement(briefing=self.manifest.briefing, number=self.number, ancestry=self.ancestry, erased=erased)

    @property
    def over(self) -> bool:
        """Whether it has ended. Absent labs may still lack their models."""
        return self.history.ended

    @property
    def failed(self) -> bool:
        """Whether its rounds are spent, and none of them changed the weights."""
        history = self.history
        return len(history.rounds) == self.plan.rounds and not history.learned


def runs_in(folder: Path) -> list[Run]:
    """Return the server's runs, the oldest first."""
    return [Run(path, manifest) for path, manifest in run_manifest.numbered_runs(Manifest, folder)]


def last_complete(runs: Sequence[Run]) -> Run | None:
    """Return the last of these runs that has ended and still has its weights: the one that a new run starts from."""
    return next((run for run in reversed(runs) if run.over and not run.erased), None)


def choose_run(folder: Path, options: StartOptions) -> Run:
    """Return the last run, or a new one if that is asked for. A run that has not begun takes new settings.

    An erased run is always followed by a new one, and its seed is never used again: the same rounds, less one lab,
    would differ from its own by just that lab's updates, so the other labs refuse them.
    """
    runs = runs_in(folder)
    last = runs[-1] if runs else None
    if any(run.erased and run.plan.seed == options.seed for run in runs):
        options = replace(options, seed=None)
    rules, plan, recipe = _settings(last, options)
    if last is None:
        return _create(run_manifest.next_folder(folder), [], rules, plan, recipe)
    differences = _differences(last, plan, recipe)
    repeated = last.manifest.started_over and not differences and not last.failed  # The same command resumes.
    start_over = options.start_over and not repeated
    if start_over and last.over and not last.erased:
        raise FedleafError(
            f"Run {last.number} is complete, so --start-over has nothing to give up. Use --next-season to go on from "
            "its backbones, or `fedleaf server init` with a new folder to begin from the pretrained ones."
        )
    if start_over or last.erased or (options.next_season and last.over):
        if (last.erased or not last.over) and options.seed is None:
            unused = max(run.plan.seed for run in runs) + 1  # Labs give no round's answer to a second sum.
            plan = plan.model_copy(update={"seed": unused})
        rules = QuorumPolicy(labs=options.labs, quorum=options.quorum, deadline=rules.deadline)
        return _create(run_manifest.next_folder(folder), runs, rules, plan, recipe, started_over=options.start_over)
    if last.history.rounds or any((last.folder / SUMS_FOLDER).glob("*")):
        remedy = "--next-season to start the next" if last.over else "--start-over to give it up"
        run_manifest.require_same(
            differences, f"Run {last.number} has", f"Leave those options out to resume it, or add {remedy}."
        )
    if differences:
        return _create(last.folder, runs[:-1], rules, plan, recipe)
    return _stored(Run(last.folder, last.manifest.model_copy(update={"rules": rules})))


def _differences(run: Run, plan: Plan, recipe: Recipe) -> list[str]:
    """A phrase for each way in which a run is not the one asked for."""
    stored = run.plan
    found = run_manifest.differences(stored, plan, only=("rounds", "seed"), wording="--{key} {was}")
    if run_manifest.differences(stored, plan, only=("strategy", "strategy_options")):
        options = "".join(f" --strategy-option {key}={value:g}" for key, value in stored.strategy_options.items())
        found.append(f"--strategy {stored.strategy or 'default'}{options}")
    if recipe != run.manifest.briefing.recipe:
        found.append("another recipe")
    return found


def _settings(last: Run | None, options: StartOptions) -> tuple[QuorumPolicy, Plan, Recipe]:
    def merged(earlier: files.Record, *keys: str) -> dict[str, object]:
        return dict(earlier) | {key: wish for key in keys if (wish := getattr(options, key)) is not None}

    rules = validate(
        QuorumPolicy, merged(last.manifest.rules if last else QuorumPolicy(), *QuorumPolicy.model_fields), "The options"
    )
    before = last.plan if last else Plan()
    plan = validate(Plan, merged(before, "rounds", "seed", "strategy", "strategy_options"), "The options")
    if plan.strategy != before.strategy and options.strategy_options is None:
        plan = plan.model_copy(update={"strategy_options": {}})
    strategies.usable(None, plan, masked=True)
    usual = "tuned" if plan.strategy else "default"  # Flower's strategies are made for training by gradients.
    recipe = last.manifest.briefing.recipe if last and not options.recipe else load_recipe(options.recipe or usual)
    if options.rounds is None and (last is None or recipe != last.manifest.briefing.recipe):
        plan = plan.model_copy(update={"rounds": recipe.rounds})
    if recipe.frozen:
        raise FedleafError(
            "Frozen backbones would leave the labs nothing to share. Give a recipe without frozen = true."
        )
    if any(isinstance(stage, Custom) for stage in recipe.preprocess):
        raise FedleafError('Labs run no custom stage of a server. Give a recipe without stage = "custom".')
    return rules, plan, recipe


def _create(
    folder: Path, earlier: list[Run], rules: QuorumPolicy, plan: Plan, recipe: Recipe, *, started_over: bool = False
) -> Run:
    parent = last_complete(earlier)
    (Checkpoint.load(parent.folder).next_season() if parent else Checkpoint()).save(folder)
    briefing = RunConfig(
        run_id=secrets.token_hex(16), rounds=plan.rounds, seed=plan.seed, recipe=recipe, continued=parent is not None
    )
    manifest = Manifest(
        briefing=briefing,
        rules=rules,
        started_over=started_over,
        strategy=plan.strategy,
        strategy_options=plan.strategy_options,
        ancestry=parent.lineage if parent else Lineage(),
    )
    return _stored(Run(folder, manifest))


def _stored(run: Run) -> Run:
    files.save(run.folder / run_manifest.FILE_NAME, run.manifest)
    return run
