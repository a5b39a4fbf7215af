"""Whether joining helped, at home and elsewhere. A verdict and its sentences come from the same figures."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal

from fedleaf_common.classes.names import normalise
from fedleaf_common.reports.wording import counted, percent, points
from fedleaf_common.results import Gain, LabResult, Results, Score, Trial

Tone = Literal["good", "bad", "level", "untested"]

_HEADLINES: dict[Tone, str] = {"good": "Joining helped", "level": "No clear difference", "bad": "Alone did better"}
_SMALLEST_SHOWN = 0.0005
_MORE_PHOTOS = "With more photos, the next run will choose more surely."


@dataclass(frozen=True)
class Verdict:
    """A headline, the sentences behind it, and each model's accuracy as far as it was measured."""

    headline: str
    sentences: list[str]
    tone: Tone = "untested"
    federated: float | None = None
    alone: float | None = None
    gain: Gain | None = None

    def adding(self, *sentences: str) -> "Verdict":
        """Return the verdict with more sentences."""
        return replace(self, sentences=[*self.sentences, *sentences])


def at_home(results: Results, name: str) -> Verdict:
    """Return the verdict on a lab's own test photos."""
    test = results.labs[name].test
    if test.federated is None:
        return Verdict("Not tested", ["The lab has no test photos, so its accuracy is unknown. Add photos."])
    photos = f"the lab's {counted(test.federated.photos, 'test photo')}"
    if had_no_partner(results):
        sentence = f"The model got {percent(test.federated.accuracy)} of {photos} right."
        return Verdict("No other lab took part", [sentence], federated=test.federated.accuracy)
    gain = Gain(accuracy=test.difference.accuracy, interval=test.difference.interval) if test.difference else None
    return _compared(photos, test.federated.accuracy, gain)


def elsewhere(results: Results, name: str) -> Verdict:
    """Return the verdict on other labs' test photos. Those that are the lab's own too say nothing of elsewhere."""
    lab = results.labs[name]
    if lab.partners is None:
        return Verdict("Not tested", [_why_not_elsewhere(results, name)])
    trial = lab.partners.elsewhere
    if trial is None:
        return Verdict("Not tested", ["The crop's labs test on the same photos, which says nothing of elsewhere."])
    if trial.federated.lacking == trial.photos:
        return Verdict("Not tested", ["The other labs' test photos show only classes that the model lacks."])
    photos = f"{counted(trial.photos, 'test photo')} from the crop's other labs"
    verdict = _compared(photos, trial.federated.accuracy, trial.difference).adding(*_certainty(trial), *lacking(trial))
    if shared := lab.partners.photos - trial.photos:
        return verdict.adding(f"Left out, as they are this lab's test photos too: {shared:,} more.")
    return verdict


def across_the_network(results: Results) -> Verdict:
    """Return the verdict on all labs' validation photos together, each at its own lab."""
    pooled = results.gain
    if pooled is None:
        return Verdict("Not compared", ["The labs' comparisons with training alone were not added up in this run."])
    photos = f"{counted(pooled.photos, 'validation photo')} at {counted(pooled.labs, 'lab')}"
    verdict = _compared(photos, pooled.right / pooled.photos, Gain(accuracy=pooled.gain, interval=pooled.interval))
    return verdict.adding("These photos also helped to choose settings, so this is no test.")


def any_tested_elsewhere(results: Results) -> bool:
    """Return whether some lab has figures for elsewhere."""
    return any(elsewhere(results, name).federated is not None for name in results.labs)


def had_no_partner(results: Results) -> bool:
    """Return whether the run is a simulation of one lab, whose model holds nobody else's work."""
    is_simulated = all(lab.shares_classes_with is not None for lab in results.labs.values())
    return is_simulated and len(results.labs) + len(results.unfinished) == 1 and not results.continued


def exported(results: Results, name: str) -> list[str]:
    """Return which model the lab was given, why, and what follows if the test favours the other."""
    choice = results.labs[name].choice
    if had_no_partner(results):
        return []
    photos = counted(choice.validation_photos, "validation photo")
    if choice.exported == "alone":
        lines = [f"The lab's model is the one trained alone, which was clearly better on its {photos}."]
        if "good" in (at_home(results, name).tone, elsewhere(results, name).tone):
            lines.append(f"That choice came before the test, so the model lacks the gain above. {_MORE_PHOTOS}")
        return lines
    why = {
        "better": f", which was clearly better on its {photos}",
        "too_close": ". A lab gets that unless training alone is clearly better on its validation photos",
        "wanted_classes": ", since only that knows all the classes that the lab wants and others trained",
        "not_compared": "",
    }[choice.reason]
    lines = [f"The lab's model is the federated one{why}."]
    if at_home(results, name).tone == "bad" and choice.reason != "wanted_classes":
        lines.append(f"That choice came before the test, in which training alone did better at home. {_MORE_PHOTOS}")
    return lines


def overall(results: Results) -> list[str]:
    """Return the verdicts of all labs in a sentence for home, and one for elsewhere."""
    home = [at_home(results, name) for name in results.labs]
    away = [elsewhere(results, name) for name in results.labs]
    return [
        _tally("At home", home, "their own test photos") or "At home, no lab has test photos.",
        _tally("Elsewhere", away, "other labs' test photos") or f"Elsewhere, nothing was tested. {_reason(away)}",
    ]


def lacking(trial: Trial) -> list[str]:
    """Return how many of a trial's photos are of classes that the models lack."""
    federated = trial.federated.lacking
    alone = trial.alone.lacking if trial.alone else federated
    if not (federated or alone):
        return []
    counts = f"{federated:,}" if federated == alone else f"{federated:,} federated, {alone:,} alone"
    return [f"Photos of a class that a model lacks count as wrong ({counts})."]


def _compared(photos: str, federated: float, gain: Gain | None) -> Verdict:
    """A gain or a loss is claimed only if all its interval, as it is printed, lies on one side of zero."""
    result = f"Of {photos}, the federated model got {percent(federated)} right"
    if gain is None:
        return Verdict("Not compared with training alone", [f"{result}."], federated=federated)
    low, high = gain.interval
    tone: Tone = "good" if low > _SMALLEST_SHOWN else "bad" if high < -_SMALLEST_SHOWN else "level"
    meaning = {
        "good": f"The true gain is probably between {100 * low:.1f} and {100 * high:.1f} points.",
        "bad": f"The true loss is probably between {-100 * high:.1f} and {-100 * low:.1f} points.",
        "level": f"Luck could explain that: the true difference is probably {points(low)} to {points(high)} points.",
    }[tone]
    alone = max(federated - gain.accuracy, 0)
    sentences = [f"{result}, and training alone {percent(alone)}.", meaning]
    return Verdict(_HEADLINES[tone], sentences, tone, federated, alone, gain)


def _certainty(trial: Trial) -> list[str]:
    lines = [f"The federated model {_when_sure(trial.federated)}."]
    return [*lines, f"The one trained alone {_when_sure(trial.alone)}."] if trial.alone else lines


def _when_sure(score: Score) -> str:
    if score.sure_accuracy is None:
        return "was sure of none"
    return f"was sure of {percent(score.sure_share)}, and then right on {percent(score.sure_accuracy)}"


def _why_not_elsewhere(results: Results, name: str) -> str:
    lab = results.labs[name]
    if lab.shares_classes_with is None:
        return "Photos never leave their labs, so the model was not tested on other labs' photos."
    others = (other for other_name, other in results.labs.items() if other_name != name and other.test.federated)
    if any(_crops(other) & _crops(lab) for other in others):
        return "The release that made this model did not test it on other labs' photos."
    return "No other lab in the run has test photos of the same crop."


def _crops(lab: LabResult) -> set[str]:
    return set(map(normalise, lab.crops))


def _tally(place: str, verdicts: Sequence[Verdict], photos: str) -> str | None:
    federated = [verdict.federated for verdict in verdicts if verdict.federated is not None]
    alone = [verdict.alone for verdict in verdicts if verdict.alone is not None]
    if not federated:
        return None
    mean = f"On average, labs got {percent(fmean(federated))} of {photos} right"
    if not alone:
        return f"{place}, there is no comparison with training alone. {mean}."
    tones = Counter(verdict.tone for verdict in verdicts)
    outcomes: dict[Tone, str] = {"good": "helped", "level": "made no clear difference for", "bad": "did harm to"}
    *first, last = (f"{outcome} {counted(tones[tone], 'lab')}" for tone, outcome in outcomes.items() if tones[tone])
    listed = f"{', '.join(first)} and {last}" if first else last
    return f"{place}, joining {listed}. {mean} with the federated model, and {percent(fmean(alone))} alone."


def _reason(verdicts: Sequence[Verdict]) -> str:
    """The reason that all these verdicts give, if they give only one."""
    reasons = {verdict.sentences[0] for verdict in verdicts}
    return reasons.pop() if len(reasons) == 1 else "Each lab's part says why."
