"""A lab's result in plain words, for the report and for the terminal."""

from collections.abc import Sequence
from statistics import fmean
from typing import Literal

from fedleaf_common.config.ensemble_spec import FROZEN
from fedleaf_common.config.settings import Plan
from fedleaf_common.results import (
    Background,
    Comparison,
    Evaluation,
    LabResult,
    ModelPromotion,
    Results,
    RoundSummary,
    Source,
    strategy_of,
)
from fedleaf_common.updates import UpdateKey

Tone = Literal["good", "bad", "level"]

TELLING_BACKGROUND = (
    "In the lab's photos the background gives the class away, so the model may do far worse in a new field."
)
_FEW_PHOTOS = 10
_METHODS = {
    "pooled": "backbones trained on all labs' photos in one place",
    "fedavg-local-heads": "FedAvg with local heads and no server step",
    "fedprox-local-heads": "FedProx with local heads",
    "whole": "training the whole backbones",
    "median": "the coordinate median of the labs' changes",
}


def percent(share: float | None) -> str:
    """Return a share as a percentage."""
    return "n/a" if share is None else f"{100 * share:.1f}%"


def points(difference: float) -> str:
    """Return a difference between shares in percentage points, with its sign."""
    return f"{round(100 * difference, 1) + 0.0:+.1f}"


def headline(lab: LabResult) -> tuple[str, Tone]:
    """Return the verdict on federation. It claims a gain or loss only if all the interval is on one side of zero."""
    if lab.test.federated is None:
        return "Not tested", "level"
    if lab.test.difference is None:
        return "Not compared with training alone", "level"
    low, high = lab.test.difference.interval
    if low > 0:
        return "Federation helped", "good"
    if high < 0:
        return "Training alone did better", "bad"
    return "No clear difference", "level"


def figures(lab: LabResult) -> str:
    """Return the lab's test accuracy, federated and alone."""
    test = lab.test
    if test.federated is None:
        return "This lab has no test photos, so its accuracy is unknown. Add photos, or a test folder."
    text = f"The federated model got {percent(test.federated.accuracy)} of {test.federated.photos} test photos right"
    if test.alone is None or test.difference is None:
        return f"{text}."
    low, high = test.difference.interval
    return (
        f"{text}, and the lab alone {percent(test.alone.accuracy)}: {points(test.difference.accuracy)} points, "
        f"probably between {points(low)} and {points(high)}."
    )


def exported(lab: LabResult) -> str:
    """Return which model was exported, and why."""
    choice = lab.choice
    model = "the federated model" if choice.exported == "federated" else "the model trained alone"
    close = f"{choice.validation_photos} validation photos could not tell the two apart"
    why = {
        "better": f"it was clearly better on {choice.validation_photos} validation photos",
        "too_close": close if choice.validation_photos else "there were no unseen validation photos to compare on",
        "wanted_classes": "only it knows all the classes that this lab wants and others trained",
        "not_compared": "training alone was switched off",
    }[choice.reason]
    return f"Exported {model}, because {why}."


def cautions(lab: LabResult) -> list[str]:
    """Return what the lab should know before it trusts its model."""
    lines = list(lab.near_misses)
    if borrowed := _classes(lab, "other_labs"):
        lines.append(f"Learned from other labs only (the lab alone misses every such photo): {', '.join(borrowed)}.")
    if untrained := _classes(lab, "untrained"):
        lines.append(f"No lab trained these classes, so the model never predicts them: {', '.join(untrained)}.")
    untested = [name for name, info in lab.classes.items() if not info.test and info.source != "untrained"]
    if untested and lab.test.federated:
        lines.append(f"No test photos, so not checked: {', '.join(untested)}.")
    if lab.photos_used is not None and lab.photos_used < sum(info.train for info in lab.classes.values()):
        lines.append(photos_used(lab))
    if lab.background and lab.background.far_above_chance:
        lines.append(TELLING_BACKGROUND)
    if lab.local:
        lines.append(f"Too few labs shared these backbones, so they stayed local: {', '.join(lab.local)}.")
    if lab.privacy:
        spend = f"epsilon {lab.privacy.epsilon:.2f} of {lab.privacy.budget:g}, at delta {lab.privacy.delta:g}"
        lines.append(f"Privacy budget used: {spend}. It covers what the lab sent, not its model file or this report.")
    return lines


def background(check: Background) -> str:
    """Return how much the photos' backgrounds give away."""
    text = (
        f"Their borders alone give {check.accuracy:.0%} of photos the right class; guessing gives {check.chance:.0%}."
    )
    if not check.far_above_chance:
        return f"{text} The background gives little away."
    return (
        f"{text} So the background goes with the class, as when each is photographed in its own place or light. "
        "A model can learn that in place of the disease, pass its test, and fail in a new field. Photograph every "
        "class in the same surroundings. Where leaves fill the frame, the border is leaf, and this matters less."
    )


def photos_used(lab: LabResult) -> str:
    """Return how many of the lab's training photos its model learned from. Empty if that is not known."""
    held = sum(info.train for info in lab.classes.values())
    if lab.photos_used is None:
        sampled = lab.privacy and lab.choice.exported == "federated"
        return "Under its privacy budget, each round drew up to about 1,000 training photos." if sampled else ""
    if lab.photos_used == held:
        return f"It trained on all {held:,} of the lab's training photos."
    return (
        f"It trained on {lab.photos_used:,} of the lab's {held:,} training photos. The others belong to rounds that "
        "the lab was not part of, or that were not kept, or are more than the recipe's head takes."
    )


def confidence(evaluation: Evaluation) -> str:
    """Return how often a model was sure, and how well its confidence matched its accuracy."""
    error = 100 * (evaluation.calibration_error or 0)
    gap = f"Its confidence differed from its accuracy by {error:.1f} points (calibration error)."
    if evaluation.sure_accuracy is None:
        return f"It was sure of none of the photos. {gap}"
    share = percent(evaluation.sure_share)
    accuracy = percent(evaluation.sure_accuracy)
    return f"It was sure of {share} of the photos, and right on {accuracy} of those. {gap}"


def limits(lab: LabResult) -> list[str]:
    """Return the limits that the model card lists."""
    lines = [
        "A disease that is not listed here may be taken for one that is.",
        "In other fields and seasons, or with other cameras, expect lower accuracy and more answers of “not sure”.",
    ]
    if borrowed := _classes(lab, "other_labs"):
        lines.append(f"Unverified locally, since only other labs trained them: {', '.join(borrowed)}.")
    if thin := [name for name, info in lab.classes.items() if info.source != "untrained" and info.test < _FEW_PHOTOS]:
        lines.append(f"Fewer than {_FEW_PHOTOS} test photos, so little is known of: {', '.join(thin)}.")
    if lab.background and lab.background.far_above_chance:
        lines.append(f"The photos' backgrounds give their class away. {background(lab.background)}")
    if not lab.safeguards:
        lines.append("It is not calibrated, and answers even for a picture that shows no leaf.")
    elif not lab.safeguards.familiar_photos:
        lines.append("It had too few photos to learn how the crop looks, so it is never sure.")
    elif not lab.safeguards.calibration_photos:
        lines.append("Its confidence is not calibrated, since the lab has no photo to spare for that. Add photos.")
    elif lab.safeguards.calibration_photos < 3 * _FEW_PHOTOS:
        lines.append(f"Its confidence was calibrated on only {lab.safeguards.calibration_photos} validation photos.")
    return lines


def overall(results: Results) -> str:
    """Return the run's result over all labs, with what is needed to read it."""
    tests = [lab.test for lab in results.labs.values()]
    federated = [test.federated.accuracy for test in tests if test.federated]
    alone = [test.alone.accuracy for test in tests if test.alone]
    if not federated:
        return "No lab has test figures."
    kind = "generated leaves" if results.generated else "test photos"
    text = f"Mean accuracy on {kind}: {percent(fmean(federated))} federated"
    text += f", {percent(fmean(alone))} alone." if alone else "."
    if method := _METHODS.get(results.plan.method):
        text += f" Here “federated” stands for a baseline: {method}."
    if strategy_of(results.rounds):
        text += f" {strategy(results.rounds)}"
    if results.hook:
        text += f" The labs trained with the hook {results.hook}."
    if all(lab.shares_classes_with == [] for lab in results.labs.values()):
        text += " No two labs have a class in common, so expect little from federation."
    if results.continued and alone:
        text += " The federation went on from an earlier run while each lab alone began afresh, so it trained longer."
    return text


def strategy(rounds: Sequence[RoundSummary]) -> str:
    """Return how the labs' updates were combined."""
    return f"The server's strategy: {strategy_of(rounds) or 'FedAvg with a server step (the default)'}."


def experiment(plan: Plan) -> str:
    """Return what is unusual in a simulation's design."""
    lines = {
        f"Partition: {plan.partition}, with a skew of {plan.strength:.3g}.": plan.partition != "even",
        f"Each round asked {plan.share:.0%} of the labs.": plan.share < 1,
        f"A lab dropped out of a round with a chance of {plan.dropouts:.0%}.": plan.dropouts,
    }
    return " ".join(line for line, holds in lines.items() if holds)


def succession(outcome: ModelPromotion) -> str:
    """Return whether a new season's model replaced the lab's current one."""
    if not outcome.photos:
        return "The lab keeps its current model, since it has no validation photos on which to compare the new one."
    decision = "The new model replaces the current one" if outcome.replaced else "The lab keeps its current model"
    return (
        f"{decision}: of {outcome.photos} validation photos, the new one got {outcome.right_now} right, "
        f"and the one before it {outcome.right_before}."
    )


def significance(comparison: Comparison) -> str:
    """Return which rows of a comparison differ by more than luck."""
    ranking = comparison.ranking
    if ranking is None:
        return "One run of each cannot tell a difference from luck. Add --seeds or --folds."
    test = f"Friedman's test: chi-squared {ranking.chi2:.2f}, p = {ranking.p:.3g}."
    apart = [f"{a.first} and {a.second}" for a in ranking.pairs if a.nemenyi_p < 0.05 and ranking.p < 0.05]
    return f"{test} By Nemenyi's test at 5%, {'these differ: ' + '; '.join(apart) if apart else 'no two differ'}."


def incidents(rounds: Sequence[RoundSummary]) -> list[str]:
    """Return all that kept a round from going as planned."""
    fates = {
        "oversized": "was discarded: its sum was larger than clipping allows",
        "undone": "was undone: the summed validation score collapsed",
        "lost": "was lost: too few of its labs could unmask it",
        "skipped": "was skipped: the strategy gave no new weights",
    }
    lines = []
    for summary in rounds:
        lines += [f"{lab} was left out of round {summary.number}: {why}." for lab, why in summary.left_out.items()]
        if summary.fate in fates:
            lines.append(f"Round {summary.number} {fates[summary.fate]}.")
    return lines


def limitations(rounds: Sequence[RoundSummary]) -> list[str]:
    """Return what the rule of three labs to a sum cost this run."""
    lines = []
    kept = [summary for summary in rounds if summary.fate == "kept" and summary.summed]
    keys = {UpdateKey.of(array) for summary in kept for array in summary.summed}
    backbones = sorted({key.backbone for key in keys if key})
    if frozen := [name for name in backbones if UpdateKey("tail", name) not in keys and not name.endswith(FROZEN)]:
        lines.append(
            f"Too few labs were without a privacy budget to train more than the projection of {', '.join(frozen)}."
        )
    if uncounted := [str(summary.number) for summary in kept if not summary.counted]:
        lines.append(
            f"No validation counts were summed in round {', '.join(uncounted)}, so a collapse would have gone "
            "unnoticed. For privacy, counts are summed only within fixed groups of labs, and each group lacked a lab."
        )
    return lines


def _classes(lab: LabResult, source: Source) -> list[str]:
    return [name for name, info in lab.classes.items() if info.source == source]
