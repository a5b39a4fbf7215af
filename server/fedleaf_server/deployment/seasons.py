"""The server's runs, one folder each: which one `start` goes on with, and what a new one starts from."""

import secrets
from dataclasses import dataclass
from pathlib import Path

from fedleaf_common.config.recipe import Recipe, load_recipe
from fedleaf_common.config.settings import Plan
from fedleaf_common.config.user_files import validate
from fedleaf_common.errors import FedleafError
from fedleaf_common.protocol.enrolment import RunConfig
from fedleaf_common.storage import files
from fedleaf_server import checkpoint
from fedleaf_server.checkpoint import Checkpoint, History
from fedleaf_server.federation import SUMS_FOLDER
from fedleaf_server.labs.presence import QuorumPolicy

_MANIFEST = "run.json"


class Manifest(files.Stored):
    briefing: RunConfig
    rules: QuorumPolicy
    started_over: bool = False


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


@dataclass(frozen=True)
class Run:
    folder: Path
    manifest: Manifest

    @property
    def number(self) -> int:
        return int(self.folder.name)

    @property
    def plan(self) -> Plan:
        return Plan(rounds=self.manifest.briefing.rounds, seed=self.manifest.briefing.seed)

    @property
    def history(self) -> History:
        return checkpoint.read_history(self.folder)

    @property
    def over(self) -> bool:
        """Absent labs may still lack their models."""
        return self.history.ended

    @property
    def failed(self) -> bool:
        """Whether its rounds are spent, and none of them changed the weights."""
        rounds = self.history.rounds
        return len(rounds) == self.plan.rounds and not any(summary.server_steps for summary in rounds)


def runs_in(folder: Path) -> list[Run]:
    manifests = (path for path in folder.glob(f"*/{_MANIFEST}") if path.parent.name.isdecimal())
    return sorted((Run(path.parent, files.load(Manifest, path)) for path in manifests), key=lambda run: run.number)


def choose_run(folder: Path, options: StartOptions) -> Run:
    """Resume the last run, unless a new one is asked for. A run in which nothing has happened takes new settings."""
    runs = runs_in(folder)
    last = runs[-1] if runs else None
    rules, plan, recipe = _settings(last, options)
    if last is None:
        return _create(folder / "001", [], rules, plan, recipe)
    differences = [f"--{key} {was}" for key, was in last.plan if was != getattr(plan, key)]
    differences += ["another recipe"] if recipe != last.manifest.briefing.recipe else []
    repeated = last.manifest.started_over and not differences and not last.failed  # The same command resumes.
    start_over = options.start_over and not repeated
    if start_over and last.over:
        raise FedleafError(
            f"Run {last.number} is complete, so --start-over has nothing to give up. Use --next-season to go on from "
            "its backbones, or `fedleaf server init` with a new folder to begin from the pretrained ones."
        )
    if start_over or (options.next_season and last.over):
        if not last.over and options.seed is None:
            plan = plan.model_copy(update={"seed": plan.seed + 1})  # Labs give no round's answer to a second sum.
        rules = QuorumPolicy(labs=options.labs, quorum=options.quorum, deadline=rules.deadline)
        return _create(folder / f"{last.number + 1:03}", runs, rules, plan, recipe, started_over=options.start_over)
    if differences and (last.history.rounds or any((last.folder / SUMS_FOLDER).glob("*"))):
        remedy = "--next-season to start the next" if last.over else "--start-over to give it up"
        raise FedleafError(
            f"Run {last.number} has {' and '.join(differences)}. Leave those options out to resume it, or add {remedy}."
        )
    if differences:
        return _create(last.folder, runs[:-1], rules, plan, recipe)
    return _stored(Run(last.folder, last.manifest.model_copy(update={"rules": rules})))


def _settings(last: Run | None, options: StartOptions) -> tuple[QuorumPolicy, Plan, Recipe]:
    def merged(earlier: files.Record, *keys: str) -> dict[str, object]:
        return dict(earlier) | {key: wish for key in keys if (wish := getattr(options, key)) is not None}

    rules = validate(
        QuorumPolicy, merged(last.manifest.rules if last else QuorumPolicy(), *QuorumPolicy.model_fields), "The options"
    )
    plan = validate(Plan, merged(last.plan if last else Plan(), "rounds", "seed"), "The options")
    recipe = last.manifest.briefing.recipe if last and not options.recipe else load_recipe(options.recipe or "default")
    if recipe.frozen:
        raise FedleafError(
            "Frozen backbones would leave the labs nothing to share. Give a recipe without frozen = true."
        )
    return rules, plan, recipe


def _create(
    folder: Path, earlier: list[Run], rules: QuorumPolicy, plan: Plan, recipe: Recipe, *, started_over: bool = False
) -> Run:
    finished = [run for run in earlier if run.over]
    (Checkpoint.load(finished[-1].folder).next_season() if finished else Checkpoint()).save(folder)
    briefing = RunConfig(
        run_id=secrets.token_hex(16), rounds=plan.rounds, seed=plan.seed, recipe=recipe, continued=bool(finished)
    )
    return _stored(Run(folder, Manifest(briefing=briefing, rules=rules, started_over=started_over)))


def _stored(run: Run) -> Run:
    files.save(run.folder / _MANIFEST, run.manifest)
    return run
