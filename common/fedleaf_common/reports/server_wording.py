"""A server's state in plain words, for its report, its status page and the terminal."""

from collections.abc import Sequence

from fedleaf_common.config.ensemble_spec import SOLVED
from fedleaf_common.lineage import Lineage
from fedleaf_common.reports import wording
from fedleaf_common.results import LabSummary, PooledGain, ServerResults, SummedScore, Withdrawal

NOT_RECALLED = (
    "What has left the server cannot be recalled: the models and weights that labs hold, invites that carry a model, "
    "exported models, and backups. The summed scores in the reports stay too."
)
AFTER_LEAVING = (
    "From the next run, each other lab leaves a secret few of its validation photos unscored, so that the totals "
    "before and after do not give this lab's. Classes that only this lab had will be seen to vanish."
)


def state(results: ServerResults) -> str:
    """Return whether the server runs, how far its run has come, and at its end whether joining helped."""
    if results.erased or not (results.gain or results.without_gain):
        return _progress(results)
    if results.gain:
        return f"{_progress(results)} {pooled_gain(results.gain)}"
    return f"{_progress(results)} There is no comparison with training alone: {results.without_gain}."


def _progress(results: ServerResults) -> str:
    server = f"The server for {results.address}"
    if not results.run:
        return f"{server} has not been started."
    if results.erased:
        return f"The weights of run {results.run} are deleted, because a lab has withdrawn."
    if results.complete and not results.running:
        return f"Run {results.run} is complete, after {results.round} rounds."
    if not results.running:
        return f"{server} is stopped. Run {results.run} has done {results.round} of {results.planned_rounds} rounds."
    return f"{server} is running. Run {results.run}: {stage(results)}."


def stage(results: ServerResults) -> str:
    """Return what a run is at, as a phrase."""
    if results.erased:
        return "erased"
    if results.complete:
        return "complete"
    if not results.shared:
        return f"before round 1 of {results.planned_rounds}"
    if results.round < results.planned_rounds:
        return f"round {results.round + 1} of {results.planned_rounds}"
    return "labs make their models" if results.fusion else "tuning the fusion"


def awaited(results: ServerResults) -> str | None:
    """Return what a running server waits for, if anything."""
    if results.waiting:
        return f"Waiting. {results.waiting}"
    busy = [name for name, lab in results.labs.items() if lab.activity in ("working", "sending")]
    return f"Waiting for the answer of {', '.join(busy)}." if busy else None


def lab_state(lab: LabSummary) -> str:
    """Return where a lab stands, in a few words."""
    if lab.state == "invited" and lab.finished:
        return "invited, with the model"
    if lab.state != "enrolled":
        return lab.state
    if lab.finished:
        return "has its model"
    return lab.activity or ("here" if lab.present else "absent")


def work(name: str, results: ServerResults) -> str:
    """Return how much of a lab's work the newest weights hold."""
    lineage = results.lineage or Lineage()
    runs = lineage.runs_of(name)
    if not runs:
        return "deleted" if any(done.lab == name and done.erased for done in results.withdrawals) else "none"
    rounds = lineage.rounds_of(name)
    where = f"of run {runs[0]}" if len(runs) == 1 else f"in {len(runs)} runs"
    return f"{rounds} round{'' if rounds == 1 else 's'} {where}"


def runs_named(numbers: Sequence[int]) -> str:
    """Return "run 2", or "runs 2, 3"."""
    return f"run{'' if len(numbers) == 1 else 's'} {', '.join(map(str, numbers))}"


def starting_point(ancestry: Lineage) -> str:
    """Return the weights that a run with this ancestry starts from, as a phrase."""
    if ancestry.runs:
        return f"the backbones of run {ancestry.runs[-1].number}"
    return "pretrained backbones" if ancestry.whole else "an earlier run's backbones"


def withdrawal(done: Withdrawal) -> str:
    """Return who withdrew, and what was deleted for it."""
    how = "withdrew" if done.by == "lab" else "was withdrawn"
    if done.erased is None:
        outcome = "Its work is not deleted yet."
    elif done.erased:
        outcome = f"The weights of {runs_named(done.erased)} held its work, and are deleted."
    else:
        outcome = "No weights held its work."
    return f"Lab {done.lab} {how} on {done.time:%Y-%m-%d}. {outcome}"


def scores(results: ServerResults) -> dict[int, float]:
    """Return the summed validation accuracy after each round scored. Privacy noise can push it past 0 or 1."""
    counts = {summary.after: summary.validation for summary in results.rounds if summary.validation[1] > 0}
    last = max((summary.number for summary in results.rounds if summary.fate == "kept"), default=0)
    if results.final_validation[1] > 0:
        counts[last] = results.final_validation
    return {after: _accuracy(*count) for after, count in sorted(counts.items())}


def with_score(headline: str, score: SummedScore | None) -> str:
    """Return a line on how far a run has come, followed by its latest summed score if it has one."""
    if score is None or score.scored <= 0:
        return f"{headline}."
    accuracy = wording.percent(_accuracy(score.right, score.scored))
    when = f"after round {score.after}" if score.after else "at the start"
    return f"{headline}. Summed validation accuracy {when}: {accuracy} of {score.scored} photos."


def validation(score: SummedScore | None) -> str:
    """Return how the final weights did on the labs' validation photos."""
    if score is None:
        return "No validation counts could be summed over the labs."
    accuracy = wording.percent(_accuracy(score.right, score.scored))
    return f"The shared model got {accuracy} of the labs' {score.scored} validation photos right, over all their crops."


def pooled_gain(gain: PooledGain) -> str:
    """Return whether joining helped the labs on their own validation photos, and by how much."""
    low, high = gain.interval
    verdict = "Joining helped" if low > 0 else "Joining did harm" if high < 0 else "Joining made no clear difference"
    shared = gain.right / gain.photos
    return (
        f"{verdict} on the labs' own photos. Of {gain.photos} validation photos at {gain.labs} labs, the shared model "
        f"got {wording.percent(shared)} right, and training alone {wording.percent(shared - gain.gain)}: "
        f"{wording.points(gain.gain)} points (95% interval {wording.points(low)} to {wording.points(high)})."
    )


def cautions(results: ServerResults) -> list[str]:
    """Return what the coordinator should know of the run."""
    lines = [withdrawal(done) for done in results.withdrawals]
    lines += [f"{lab} has no model, because {why}." for lab, why in results.unfinished.items()]
    lines += [
        f"Too few labs shared these backbones of {name}, so they stayed local: {', '.join(lab.local)}."
        for name, lab in results.labs.items()
        if lab.local
    ]
    if noisy := [name for name, lab in results.labs.items() if lab.noisy]:
        lines.append(f"The summed scores hold privacy noise from {', '.join(noisy)}.")
    if bad := [str(summary.number) for summary in results.rounds if summary.fate != "kept"]:
        lines.append(f"Nothing was kept of round {', '.join(bad)}.")
    return lines + wording.limitations(results.rounds)


def next_steps(results: ServerResults) -> list[str]:
    """Return what the coordinator can do now. Commands stand between backquotes."""
    return [*_steps_for_server(results), *_steps_for_labs(results)]


def _steps_for_server(results: ServerResults) -> list[str]:
    if results.running:
        return []
    if unsettled := [done.lab for done in results.withdrawals if done.erased is None]:
        return [f"Run `fedleaf server withdraw` again for {', '.join(unsettled)}, to finish the deleting."]
    if not results.labs:
        return ["Invite each lab with `fedleaf server invite`, then run `fedleaf server start`."]
    if results.erased:
        origin = starting_point(results.lineage or Lineage())
        return [f"Run `fedleaf server start` to train anew from {origin}, and ask the labs to join again."]
    if results.complete:
        steps = ["For the next run, use `fedleaf server start --next-season`."]
        if any(name.endswith(SOLVED) for name in results.shared):
            steps.append("For a model to give to someone who is no lab, use `fedleaf server export`.")
        return steps
    return [f"Run `fedleaf server start` to {'resume' if results.run else 'begin'}."]


def _steps_for_labs(results: ServerResults) -> list[str]:
    lacking = {name: lab_state(lab) for name, lab in results.labs.items() if not lab.finished}

    def step(states: Sequence[str], advice: str) -> list[str]:
        names = [name for name, state in lacking.items() if state in states]
        return [f"{', '.join(names)}: {advice}"] if names else []

    expired = step(["invite expired"], "the invite has expired. Write a new one with `fedleaf server invite`.")
    if results.erased or not (results.running or results.complete):
        return expired
    if not results.running:
        advice = "without this run's model. Write a new invite with `fedleaf server invite`: it carries the model."
        return step(["absent", "invited", "invite expired"], advice)
    advice = (
        "not connected. If that lasts, ask the lab to run `fedleaf client join` with its invite. "
        "To stop waiting for a lab, use `fedleaf server revoke`."
    )
    return [*step(["absent", "invited"], advice), *expired]


def _accuracy(right: int, scored: int) -> float:
    return min(max(right / scored, 0), 1)
