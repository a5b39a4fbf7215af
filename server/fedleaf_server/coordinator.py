"""One run from the server's side: rounds, delivery, fusion tuning, and the word to finish."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedleaf_common import fusion_choice, messages, schedule, updates
from fedleaf_common.arrays import Integers
from fedleaf_common.config import Plan, Recipe
from fedleaf_common.errors import FedleafError
from fedleaf_common.fusion import Fusion
from fedleaf_common.messages import Counts, Done, Failure, Profile
from fedleaf_common.progress import Progress
from fedleaf_common.results import RoundSummary, Tuning
from fedleaf_server import fedavg, tuning
from fedleaf_server.checkpoint import Checkpoint
from fedleaf_server.exchange import Exchange
from fedleaf_server.round_sum import RoundSum


@dataclass(frozen=True)
class Job:
    """`folder` holds the checkpoint to go on from, and `nodes` gives each lab's node id."""

    folder: Path
    plan: Plan
    recipe: Recipe
    nodes: Mapping[str, int]
    progress: Progress


def server_app(job: Job) -> ServerApp:
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        _Coordinator(job, grid).run()

    return app


class _Coordinator:
    def __init__(self, job: Job, grid: Grid) -> None:
        self.job, self.progress = job, job.progress
        self.state = Checkpoint.load(job.folder)
        self.history = self.state.history
        self.exchange = Exchange(grid, job.nodes, self.history.traffic)

    def run(self) -> None:
        rounds, labs, done = self.job.plan.rounds, len(self.job.nodes), len(self.history.rounds)
        with self.progress.bar("Federated rounds", rounds * labs, done * labs) as advance:
            for number in range(done + 1, rounds + 1):
                self.history.rounds.append(self.train(number, advance))
                self.save()
        if not any(summary.server_steps for summary in self.history.rounds):
            raise FedleafError("No round's sum passed its check, so nothing was learned. Start a new run.")
        undelivered = self.deliver()
        ready = sorted(set(self.history.delivered) - set(self.history.finished))
        if self.history.tuning is None:
            self.history.tuning = self.tune(ready)
            self.save()
        self.history.unfinished = undelivered | self.finish(ready, self.history.tuning)
        self.save()

    def save(self) -> None:
        self.history.traffic = self.exchange.traffic
        self.state.save(self.job.folder)

    def enrol(self) -> dict[str, str]:
        """Learn the weight of each lab not yet enrolled. A new run pins the backbones that most labs hold."""
        profiles: dict[str, Profile] = {}
        waiting = [lab for lab in self.job.nodes if lab not in self.history.lab_weights]
        left_out = self.exchange.ask(waiting, messages.Describe(), Profile, profiles.__setitem__)
        fitting = [p.pins for _, p in sorted(profiles.items()) if list(p.pins) == self.job.recipe.backbones]
        if fitting and not self.history.pins:
            votes = Counter(str(pins) for pins in fitting)
            self.history.pins = max(fitting, key=lambda pins: votes[str(pins)])
            self.state.offsets = {name: np.zeros(pin.length, np.float32) for name, pin in self.history.pins.items()}
        for lab, profile in sorted(profiles.items()):
            if profile.pins == self.history.pins:
                self.history.lab_weights[lab] = profile.weight
            else:
                left_out[lab] = Failure.OTHER_BACKBONE.explanation
        return left_out

    def train(self, number: int, advance: Callable[[], None]) -> RoundSummary:
        left_out, weights, recipe = self.enrol(), self.history.lab_weights, self.job.recipe
        total = RoundSum(self.history.pins, weights)
        pace = schedule.pace(number, self.job.plan.rounds)
        request = messages.Train(
            number=number,
            pins=self.state.digests,
            offsets=self.state.for_labs(),
            limits={member.backbone: updates.limit_for(member, recipe.training, pace) for member in recipe.members},
            levels=updates.levels_for(sum(weights.values()) or 1),
        )
        left_out |= self.exchange.ask(weights, request, messages.Update, total.add, advance)
        self.name(left_out, f"round {number}")
        if not total.weight:
            raise FedleafError(
                f"No lab completed round {number}. Fix the cause above, then run the same command again."
            )
        right, scored = total.validation.tolist()
        steps = self.apply(total, request)
        return RoundSummary(number=number, left_out=left_out, server_steps=steps, validation=(right, scored))

    def apply(self, total: RoundSum, request: messages.Train) -> dict[str, float]:
        """Move each tail by the mean change times its server step, and return the steps."""
        weight, levels = total.weight, request.levels
        sums = list(zip(total.changes.items(), total.energies.tolist(), strict=True))
        if not all(fedavg.plausible(change, energy=e, weight=weight, levels=levels) for (_, change), e in sums):
            self.progress.note(f"Round {request.number} is discarded: its sum is larger than clipping allows.")
            return {}
        steps = {}
        for (name, change), energy in sums:
            steps[name] = fedavg.server_step(
                change, energy=energy, weight=weight, at_most=self.job.plan.max_server_step
            )
            mean = fedavg.weighted_mean(change, weight=weight, levels=levels, limit=request.limits[name])
            self.state.offsets[name] = self.state.offsets[name] + np.float32(steps[name]) * mean
        self.state.trained[total.trained != 0] = 1
        return steps

    def deliver(self) -> dict[str, str]:
        """Send the final backbones. Returns the reason for each lab that does not hold them."""
        left_out = self.enrol()
        labs = [lab for lab in self.history.lab_weights if lab not in self.history.delivered]
        request = messages.Deliver(pins=self.state.digests, offsets=self.state.for_labs(), trained=self.state.trained)
        left_out |= self.exchange.ask(labs, request, Done, lambda lab, _: self.history.delivered.append(lab))
        self.name(left_out, "the final backbones")
        return left_out

    def tune(self, labs: Iterable[str]) -> Tuning:
        backbones, batches = self.job.recipe.backbones, []
        left_out: dict[str, str] = {}

        def summed(request: messages.Request, *shape: int) -> Integers:
            total = np.zeros(shape, np.int64)

            def add(lab: str, reply: Counts) -> None:
                messages.expect(reply.counts, np.int64, *shape)
                np.add(total, reply.counts, out=total)

            left_out.update(self.exchange.ask([lab for lab in labs if lab not in left_out], request, Counts, add))
            advance()
            return total

        def score(candidates: list[Fusion]) -> Integers:
            batches.append(len(candidates))
            request = messages.ScoreFusions(candidates=tuple(candidates))
            return summed(request, len(candidates), len(fusion_choice.COUNT_COLUMNS))

        def score_over_same_labs(candidates: list[Fusion]) -> Integers | None:
            before = len(left_out)
            counts = score(candidates)
            return counts if len(left_out) == before else None

        with self.progress.bar("Tuning the fusion", tuning.MAX_EXCHANGES) as advance:
            sums = summed(messages.ScoreMembers(), len(backbones), fusion_choice.MEMBER_COLUMNS)
            fixed = fusion_choice.fixed_candidates(backbones, sums)
            trials = fusion_choice.trials_of(fixed, score(list(fixed.values())))
            if tuning.worth_tuning(trials):
                trials += tuning.tune_weights(trials, score_over_same_labs, self.job.plan.seed)
        self.name(left_out, "fusion tuning")
        chosen = fusion_choice.choose(trials).name
        return Tuning(
            trials=trials, chosen=chosen, exchanges=1 + len(batches), candidates=sum(batches), left_out=left_out
        )

    def finish(self, labs: list[str], tuned: Tuning) -> dict[str, str]:
        request = messages.Finish(fusions={trial.name: trial.fusion for trial in tuned.trials}, chosen=tuned.chosen)
        with self.progress.bar("Testing and exporting", len(labs)) as advance:
            left_out = self.exchange.ask(labs, request, Done, lambda lab, _: self.history.finished.append(lab), advance)
        self.name(left_out, "the export")
        return left_out

    def name(self, left_out: Mapping[str, str], stage: str) -> None:
        for lab, reason in left_out.items():
            self.progress.note(f"Lab {lab} is left out of {stage}: {reason}.")
