"""A server's state in plain words, for its report and for the terminal."""

from fedleaf_common.reports import wording
from fedleaf_common.results import LabSummary, ServerResults, SummedScore


def state(results: ServerResults) -> str:
    """Return whether the server runs, and how far its run has come."""
    server = f"The server for {results.address}"
    if not results.run:
        return f"{server} has not been started."
    if results.complete and not results.running:
        return f"Run {results.run} is complete, after {results.round} rounds."
    progress = f"Run {results.run} has done {results.round} of {results.planned_rounds} rounds."
    waiting = f" Waiting. {results.waiting}" if results.waiting else ""
    return f"{server} is {'running' if results.running else 'stopped'}. {progress}{waiting}"


def lab_state(lab: LabSummary) -> str:
    """Return where a lab stands, in a word or three."""
    if lab.state != "enrolled":
        return lab.state
    return "has its model" if lab.finished else "here" if lab.present else "absent"


def scores(results: ServerResults) -> dict[int, float]:
    """Return the summed validation accuracy after each round scored. Privacy noise can push it past 0 or 1."""
    counts = {summary.after: summary.validation for summary in results.rounds if summary.validation[1] > 0}
    last = max((summary.number for summary in results.rounds if summary.fate == "kept"), default=0)
    if results.final_validation[1] > 0:
        counts[last] = results.final_validation
    return {after: min(max(right / scored, 0), 1) for after, (right, scored) in sorted(counts.items())}


def with_score(headline: str, score: SummedScore | None) -> str:
    """Return a line on how far a run has come, followed by its latest summed score if it has one."""
    if score is None or score.scored <= 0:
        return f"{headline}."
    accuracy = wording.percent(min(max(score.right / score.scored, 0), 1))
    when = f"after round {score.after}" if score.after else "at the start"
    return f"{headline}. Summed validation accuracy {when}: {accuracy} of {score.scored} photos."


def cautions(results: ServerResults) -> list[str]:
    """Return what the coordinator should know of the run."""
    lines = [f"{lab} has no model, because {why}." for lab, why in results.unfinished.items()]
    if results.unfinished:
        lines.append("Run `fedleaf server start` again to serve labs that come back.")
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
