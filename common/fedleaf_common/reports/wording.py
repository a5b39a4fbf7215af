"""A lab's result in plain words, for the report and for the terminal."""

from collections.abc import Iterable, Sequence

from fedleaf_common.classes.names import normalise
from fedleaf_common.config.ensemble_spec import FROZEN, SOLVED
from fedleaf_common.config.recipe import Recipe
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

TELLING_BACKGROUND = (
    "In the lab's photos the background gives the class away, so the model may do far worse in a new field."
)
_NO_CROP = "unspecified"
"""The crop that stored results give a lab that named none."""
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


def counted(count: int, thing: str) -> str:
    """Return "1 photo", or "1,200 photos"."""
    return f"{count:,} {thing}{'' if count == 1 else 's'}"


def some(names: Sequence[str], most: int = 6) -> str:
    """Return the first of some names, and how many others there are."""
    listed = ", ".join(names[:most])
    return f"{listed} and {len(names) - most} more" if len(names) > most else listed


def readable(label: str) -> str:
    """Return a class's name with spaces for its underscores."""
    return " ".join(label.replace("_", " ").split()) or label


def crops_named(crops: Iterable[str]) -> str:
    """Return the crops that have a name, which may be none."""
    return ", ".join(crop for crop in crops if normalise(crop) != _NO_CROP)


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
        lines.append(f"Too few labs shared these parts of the model, so they stayed local: {', '.join(lab.local)}.")
    if lab.privacy:
        spend = f"epsilon {lab.privacy.epsilon:.2f} of {lab.privacy.budget:g}, at delta {lab.privacy.delta:g}"
        lines.append(
            f"Privacy budget used: {spend}. It limits what the lab's messages reveal of any one photo, and does not "
            "cover its model file or this report."
        )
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


def making(lab: LabResult, results: Results) -> list[str]:
    """Return what a lab's model learned where, as the model card tells it."""
    lines = []
    is_federated = lab.choice.exported == "federated"
    if any(member.solved for member in (lab.own_recipe or results.recipe).members):
        lines.append("It has a solved member: one that is calculated from a single look at each photo.")
    if is_federated and lab.finished and lab.privacy:
        lines.append(
            "What the lab sent was noisy, under its privacy budget. So it finished the model on its own photos, "
            "without noise. Nothing of that was sent."
        )
    elif is_federated and lab.finished:
        lines.append("After the shared rounds, the lab finished it on its own photos. Nothing of that was sent.")
    if lab.safeguards and lab.safeguards.familiar_from == "network":
        lines.append("It says “not sure” if a picture is unlike its crop's photos at every lab of the network.")
    elif lab.safeguards and lab.safeguards.familiar_photos:
        lines.append("It says “not sure” if a picture is unlike this lab's own photos, as many from other places are.")
    return lines


def limits(lab: LabResult, results: Results) -> list[str]:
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
    return lines + _weak_safeguards(lab, results)


def design(results: Results) -> list[str]:
    """Return what a reader must know of a run's design to read its verdict."""
    lines = []
    if method := _METHODS.get(results.plan.method):
        lines.append(f"Here “federated” stands for a baseline: {method}.")
    if strategy_of(results.rounds):
        lines.append(strategy(results.rounds))
    if results.hook:
        lines.append(f"The labs trained with the hook {results.hook}.")
    if len(results.labs) > 1 and all(lab.shares_classes_with == [] for lab in results.labs.values()):
        lines.append("No two labs have a class in common, so expect little from joining.")
    if results.continued and any(lab.test.alone for lab in results.labs.values()):
        lines.append("The federated model went on from an earlier run, so it trained longer than each lab alone.")
    return lines


def network(results: Results) -> list[str]:
    """Return what the labs' summed counts say of the shared model, beside its gain."""
    lines = []
    scored = [summary for summary in results.rounds if summary.validation[1] > 0]
    if scored and not results.gain:
        right, photos = scored[-1].validation
        when = f"After round {scored[-1].after}" if scored[-1].after else "At the start"
        share = percent(min(max(right / photos, 0), 1))
        lines.append(f"{when}, it got {share} of the labs' {counted(photos, 'validation photo')} right.")
    if results.calibration:
        limit = ", and when it finds a picture unfamiliar" if results.calibration.remoteness else ""
        lines.append(f"The validation photos of {counted(results.calibration.labs, 'lab')} set its confidence{limit}.")
    return lines if lines or results.gain else ["Too few labs gave validation counts to add them up."]


def without_network(results: Results) -> list[str]:
    """Return why some crops have no network's model."""
    return list(dict.fromkeys(results.without_network.values()))


def members(recipe: Recipe) -> str:
    """Return a recipe's backbones, with the solved ones marked."""
    return ", ".join(member.backbone + (" (solved)" if member.solved else "") for member in recipe.members)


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
    with_tails = [name for name in backbones if not name.endswith((FROZEN, SOLVED))]
    if frozen := [name for name in with_tails if UpdateKey("tail", name) not in keys]:
        lines.append(
            f"Too few labs were without a privacy budget to train more than the projection of {', '.join(frozen)}."
        )
    if uncounted := [str(summary.number) for summary in kept if not summary.counted]:
        lines.append(
            f"No validation counts were summed in round {', '.join(uncounted)}, so a collapse would have gone "
            "unnoticed. For privacy, counts are summed only within fixed groups of labs, and each group lacked a lab."
        )
    return lines


def _weak_safeguards(lab: LabResult, results: Results) -> list[str]:
    safeguards = lab.safeguards
    if not safeguards:
        return ["It is not calibrated, and answers even for a picture that shows no leaf."]
    if safeguards.familiar_from == "lab" and not safeguards.familiar_photos:
        return ["It had too few photos to learn how the crop looks, so it is never sure."]
    if _is_calibrated_by_network(lab, results) or safeguards.calibration_photos >= 3 * _FEW_PHOTOS:
        return []
    if not safeguards.calibration_photos:
        return ["Its confidence is not calibrated, since the lab has no photo to spare for that. Add photos."]
    return [f"Its confidence was calibrated on only {counted(safeguards.calibration_photos, 'validation photo')}."]


def _is_calibrated_by_network(lab: LabResult, results: Results) -> bool:
    shared = results.calibration
    if shared is None or lab.choice.exported == "alone" or lab.fusion:
        return False
    return (list(shared.members), shared.fusion) == (results.fusion.backbones, results.fusion.fusion)


def _classes(lab: LabResult, source: Source) -> list[str]:
    return [name for name, info in lab.classes.items() if info.source == source]
