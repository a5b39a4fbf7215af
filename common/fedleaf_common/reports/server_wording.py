"""A server's state in plain words, for its report and for the terminal."""

from fedleaf_common.reports import wording
from fedleaf_common.results import LabSummary, ServerResults


def state(results: ServerResults) -> str:
    server = f"The server for {results.address}"
    if not results.run:
        return f"{server} has not been started."
    if results.complete and not results.running:
        return f"Run {results.run} is complete, after {results.round} rounds."
    progress = f"Run {results.run} has done {results.round} of {results.planned_rounds} rounds."
    waiting = f" Waiting. {results.waiting}" if results.waiting else ""
    return f"{server} is {'running' if results.running else 'stopped'}. {progress}{waiting}"


def lab_state(lab: LabSummary) -> str:
    if lab.state != "enrolled":
        return lab.state
    return "has its model" if lab.finished else "here" if lab.present else "absent"


def scores(results: ServerResults) -> dict[int, float]:
    """The summed validation accuracy after each round that was scored. Privacy noise can push it past 0 or 1."""
    counts = {summary.after: summary.validation for summary in results.rounds if summary.validation[1] > 0}
    last = max((summary.number for summary in results.rounds if summary.fate == "kept"), default=0)
    counts |= {last: results.final_validation} if results.final_validation[1] > 0 else {}
    return {after: min(max(right / scored, 0), 1) for after, (right, scored) in sorted(counts.items())}


def cautions(results: ServerResults) -> list[str]:
    lines = [f"{lab} has no model, because {why}." for lab, why in results.unfinished.items()]
    lines += ["Run `fedleaf server start` again to serve labs that come back."] if results.unfinished else []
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
