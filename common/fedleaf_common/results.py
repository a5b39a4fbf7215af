"""The content of results.json. Accuracies are fractions; `docs/formats.md` describes each field."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from statistics import fmean
from typing import Any, ClassVar, Literal

from pydantic import Field

from fedleaf_common.config.recipe import Recipe
from fedleaf_common.config.settings import Plan
from fedleaf_common.fusion.rules import Fusion
from fedleaf_common.fusion.selection import ScoredFusion
from fedleaf_common.lineage import Lineage
from fedleaf_common.metrics.ranking import Ranking
from fedleaf_common.metrics.significance import gain_interval
from fedleaf_common.storage.files import Checksummed, Migration, Record, Stored
from fedleaf_common.updates import UpdateKey

TrainingMode = Literal["federated", "alone"]
Reason = Literal["better", "too_close", "wanted_classes", "not_compared"]
Source = Literal["own_photos", "other_labs", "untrained", "network"]
LabState = Literal["enrolled", "invited", "invite expired", "revoked", "withdrawn"]
Activity = Literal["getting ready", "working", "sending"]
Fate = Literal["kept", "oversized", "undone", "lost", "skipped"]


class Roc(Record):
    """A ROC curve: true-positive rates at evenly spaced false-positive rates from 0 to 1, and the exact area."""

    auc: float
    tpr: list[float]


class ClassFigures(Record):
    """How well a model tells one class from all the others.

    It was sure of `sure_share` of the class's photos, and `sure_accuracy` of those are right.
    """

    photos: int
    precision: float
    recall: float
    f1: float
    specificity: float
    mcc: float
    npv: float | None = None
    fpr: float | None = None
    fnr: float | None = None
    fdr: float | None = None
    accuracy: float | None = None
    sure_share: float | None = None
    sure_accuracy: float | None = None
    roc: Roc | None


class Evaluation(Record):
    """A model's figures on labelled photos. The rows and columns of `confusion` follow the order of `per_class`.

    `sure_share` of the photos were not declined, and `sure_accuracy` of those are right. All else covers every photo.
    """

    photos: int
    accuracy: float
    accuracy_interval: tuple[float, float]
    macro_f1: float
    per_class: dict[str, ClassFigures]
    confusion: list[list[int]]
    calibration_error: float | None = None
    sure_share: float | None = None
    sure_accuracy: float | None = None


class CalibrationInfo(Record):
    """A model's calibration temperature, and how many photos set it and taught the model what is familiar.

    A model is `familiar_from` its own lab's photos, or from those of its crop at every lab of the network. One that is
    familiar from its lab and has no familiar photos finds every picture unfamiliar.
    """

    temperature: float
    calibration_photos: int
    familiar_photos: int
    familiar_from: Literal["lab", "network"] = "lab"


class Background(Record):
    """How well photos' borders alone give their class: the mean recall, on groups that the classifier had not seen."""

    photos: int
    accuracy: float
    chance: float
    far_above_chance: bool


class Difference(Record):
    """Federated minus alone, with a 95% interval on the difference in accuracy."""

    accuracy: float
    interval: tuple[float, float]
    macro_f1: float


class TestResult(Record):
    """A lab's figures on its test photos. None stands for one that was not measured."""

    federated: Evaluation | None = None
    alone: Evaluation | None = None
    difference: Difference | None = None
    fusions: dict[str, float] = {}


class Score(Record):
    """A model's figures on another lab's photos. `sure_accuracy` is None if it was sure of none.

    So many photos are of a class that the model is `lacking`. They count as wrong, and it should be sure of none.
    """

    accuracy: float
    sure_share: float
    sure_accuracy: float | None
    lacking: int
    lacking_and_sure: int


class Gain(Record):
    """The federated model's accuracy less that of training alone, with a 95% interval for paired photos."""

    accuracy: float
    interval: tuple[float, float]


class Trial(Record):
    """A lab's models on so many `photos` of other labs."""

    photos: int
    federated: Score
    alone: Score | None = None
    difference: Gain | None = None


class Partners(Trial):
    """A lab's models on the test photos of its crops' other labs, pooled. A photo that several labs have counts once.

    `elsewhere` leaves out those that are also the lab's own test photos, and is None if all are. `by_lab` has a trial
    for each of `Results.test_sets` that another lab has.
    """

    elsewhere: Trial | None
    by_lab: dict[str, Trial]


class HoldOut(Record):
    """A lab that took no part: so many `photos` to test on, and the figures of the network's model on them."""

    photos: int
    network: Score | None = None


class Choice(Record):
    """Which model was exported. The counts are validation photos, and those that only one model got right."""

    exported: TrainingMode
    reason: Reason
    validation_photos: int
    only_federated: int
    only_alone: int


class ClassInfo(Record):
    """Whose photos taught a class to a lab's model, and the lab's own photos of it."""

    source: Source
    train: int
    validation: int
    test: int


class CurvePoint(Record):
    """A round's mean training loss, and the soft vote's validation accuracy after it."""

    loss: float | None = None
    accuracy: float | None = None


class Spend(Record):
    """A lab's differential-privacy budget, and how much of it all its runs have used."""

    epsilon: float
    budget: float
    delta: float


class LabOutcome(Checksummed):
    """What a lab knows at the end of a run. `local` names the backbones that it trained by itself.

    A lab that carries common members has an `own_recipe`, whose members it fused by `own_fusion`. `fusion` names the
    final rule if the lab chose that by itself. `photos_used` counts the training photos that the exported model learned
    from in this run, where that is known. `finished` names the shared backbones that it then fitted to its own photos.

    Only a simulation can test a lab's models on its `partners`, and on each lab of the `hold_out`.
    """

    format: int = 4
    crops: list[str]
    classes: dict[str, ClassInfo]
    notes: list[str]
    choice: Choice
    test: TestResult
    curves: dict[TrainingMode, dict[int, CurvePoint]]
    trained_on_validation: bool
    onnx_max_difference: float
    near_misses: list[str] = []
    local: list[str] = []
    own_recipe: Recipe | None = None
    own_fusion: str | None = None
    fusion: str | None = None
    privacy: Spend | None = None
    safeguards: CalibrationInfo | None = None
    photos_used: int | None = None
    background: Background | None = None
    finished: list[str] = []
    partners: Partners | None = None
    hold_out: dict[str, Trial] = {}

    @property
    def exported_test(self) -> Evaluation | None:
        """The test figures of the model that was exported."""
        return self.test.federated if self.choice.exported == "federated" else self.test.alone


class Traffic(Record):
    """One lab's message sizes. The figures per round are the largest of any round."""

    upload_bytes_per_round: int = 0
    download_bytes_per_round: int = 0
    upload_bytes: int = 0
    download_bytes: int = 0

    def plus(self, more: "Traffic") -> "Traffic":
        """Return the sum of the totals, and the larger of the figures per round."""
        return Traffic(
            upload_bytes_per_round=max(self.upload_bytes_per_round, more.upload_bytes_per_round),
            download_bytes_per_round=max(self.download_bytes_per_round, more.download_bytes_per_round),
            upload_bytes=self.upload_bytes + more.upload_bytes,
            download_bytes=self.download_bytes + more.download_bytes,
        )


class LabResult(LabOutcome, Traffic):
    """A lab's outcome and traffic, as results.json lists them. Only a simulation knows `shares_classes_with`."""

    shares_classes_with: list[str] | None


class RoundSummary(Record):
    """What happened in one round.

    `summed` names the labs behind each array of weights, and `left_out` gives a reason for each of the others.
    `strategy` is the Flower strategy that was in charge, with its settings, or None for the default one.
    `server_steps` is, for each backbone, the length of its step over that of the labs' mean update.

    `validation` is the (right, scored) count of the `counted` labs, for the weights that the round started from,
    which were those `after` an earlier round; `collapsed` means that it fell too far.

    A round's `fate` is "oversized" if its sum failed the check on its size, "undone" if it was taken back after a
    collapse, "lost" if it could not be unmasked, and "skipped" if the strategy gave no new weights.
    """

    number: int
    left_out: dict[str, str]
    server_steps: dict[str, float]
    validation: tuple[int, int]
    fate: Fate
    after: int = 0
    summed: dict[str, list[str]] = {}
    counted: list[str] = []
    collapsed: bool = False
    strategy: str | None = None

    def labs_in(self, key: UpdateKey) -> list[str]:
        """Return the labs whose updates to one part of a backbone were in this round's sum."""
        return self.summed.get(key.change, [])


class SummedScore(Record):
    """The validation photos that the weights `after` a round got right, and those scored, summed over labs."""

    after: int
    right: int
    scored: int


def add_round_fates(data: dict[str, Any]) -> dict[str, Any]:
    """Migrate the `rounds` of a file of format 1, in which a round was discarded if it had no server steps."""
    rounds = [
        {"fate": "kept" if summary["server_steps"] else "oversized", "after": summary["number"] - 1} | summary
        for summary in data["rounds"]
    ]
    return data | {"rounds": rounds}


def strategy_of(rounds: Sequence[RoundSummary]) -> str | None:
    """Return the Flower strategy of a run with its settings, or None for the default one."""
    return rounds[-1].strategy if rounds else None


class Tuning(Record):
    """The fusions that were tried, and the one chosen. Each trial's weights follow the order of `backbones`."""

    trials: list[ScoredFusion]
    chosen: str
    exchanges: int
    candidates: int
    left_out: dict[str, str]
    backbones: list[str] = []

    @property
    def fusion(self) -> Fusion:
        """The fusion that was chosen."""
        return next(trial.fusion for trial in self.trials if trial.name == self.chosen)


class NetworkCalibration(Record):
    """The temperature that suits a `fusion` of the shared `members`, and the summed table of `remoteness`.

    Both come from the validation photos of so many `labs`.
    """

    members: tuple[str, ...]
    fusion: Fusion
    labs: int
    temperature: float = Field(gt=0)
    remoteness: dict[int, tuple[int, int, int]]


class PooledGain(Record):
    """The shared model against training alone, on the validation `photos` of so many `labs` together.

    `right` are those that the shared model got right. The other two counts are those that only one model got right.
    """

    labs: int
    photos: int = Field(gt=0)
    right: int = Field(ge=0)
    only_federated: int = Field(ge=0)
    only_alone: int = Field(ge=0)

    @property
    def gain(self) -> float:
        """The shared model's accuracy less that of training alone."""
        return (self.only_federated - self.only_alone) / self.photos

    @property
    def interval(self) -> tuple[float, float]:
        """A 95% interval on the gain."""
        return gain_interval(self.only_federated, self.only_alone, self.photos)


class NetworkFigures(Record):
    """The network's model on some test photos: how often it is right, is sure, and is right when sure."""

    photos: int
    accuracy: float | None = None
    sure_share: float | None = None
    sure_accuracy: float | None = None


class NetworkResult(NetworkFigures):
    """A crop's network model in a simulation, on the test photos of that crop at all `labs` together and at each.

    `file` is its path within the run's folder, if it was written. No lab trained the classes in `untrained`.
    """

    classes: list[str]
    untrained: list[str]
    labs: dict[str, NetworkFigures]
    file: str | None = None
    sha256: str | None = None


class ModelPromotion(Record):
    """Whether a run's model replaced the lab's current one: the validation photos that each got right."""

    replaced: bool
    photos: int
    right_before: int
    right_now: int


class Results(Stored):
    """A run's results. A simulation's hold every lab, and a deployed lab's only itself.

    `lineage` is that of the shared weights. Results before format 5 have none. `test_sets` lists the labs that
    have the very same test photos, under the first one's name.
    A simulation has the `network`'s model of each crop, or else the reason in `without_network`.
    """

    migrations: ClassVar[Mapping[int, Migration]] = {1: add_round_fates}

    format: int = 5
    generated: bool
    plan: Plan
    recipe: Recipe
    continued: bool
    labs: dict[str, LabResult]
    unfinished: dict[str, str]
    rounds: list[RoundSummary]
    fusion: Tuning
    masked: bool = False
    hook: str | None = None
    succession: ModelPromotion | None = None
    lineage: Lineage | None = None
    calibration: NetworkCalibration | None = None
    gain: PooledGain | None = None
    test_sets: dict[str, list[str]] = {}
    hold_out: dict[str, HoldOut] = {}
    network: dict[str, NetworkResult] = {}
    without_network: dict[str, str] = {}

    def rounds_missed(self, lab: str) -> int:
        """Return the number of rounds that a lab was left out of."""
        return sum(lab in summary.left_out for summary in self.rounds)

    def mean_test_accuracy(self, fusion: str) -> float | None:
        """Return the federated model's accuracy under one fusion, as a mean over the labs that have test photos."""
        accuracies = [lab.test.fusions[fusion] for lab in self.labs.values() if lab.test.fusions]
        return fmean(accuracies) if accuracies else None


class LabSummary(Traffic):
    """All that the server knows of a lab. `noisy` means under a privacy budget.

    `rounds` counts those of the last run whose sum it was in. `runs` are those of the lineage that hold its work.
    `activity` is what a running server knows it to be doing.
    """

    state: LabState
    fingerprint: str | None
    present: bool
    rounds: int
    local: list[str]
    noisy: bool
    finished: bool
    runs: list[int] = []
    activity: Activity | None = None


class Withdrawal(Record):
    """A lab's withdrawal. `erased` holds the runs whose weights were deleted for it, and is None until that is done."""

    lab: str
    time: datetime
    by: Literal["lab", "coordinator"]
    erased: tuple[int, ...] | None = None


class ServerResults(Stored):
    """A server and its last run, of which `round` rounds are done. `run` is 0 before the first.

    `erased` means that a withdrawal has deleted that run's weights. `lineage` is that of the newest weights that the
    server has. `page` is the address of a running server's status page.

    Once the fusion is tuned, there is the pooled `gain` over training alone with its `gain_interval`, or else the
    reason in `without_gain`.
    """

    format: int = 3
    address: str
    certificate_expires: datetime
    running: bool
    waiting: str | None
    run: int
    round: int
    planned_rounds: int
    complete: bool
    shared: list[str]
    labs: dict[str, LabSummary]
    unfinished: dict[str, str]
    rounds: list[RoundSummary]
    final_validation: tuple[int, int]
    fusion: Tuning | None
    erased: bool = False
    lineage: Lineage | None = None
    withdrawals: list[Withdrawal] = []
    page: str | None = None
    gain: PooledGain | None = None
    gain_interval: tuple[float, float] | None = None
    without_gain: str | None = None


class ComparisonRow(Record):
    """Test accuracy in each fold or seed, as a mean over labs. A fusion rule has no figures but those."""

    accuracies: list[float]
    accuracy: float
    deviation: float | None
    macro_f1: float | None = None
    seconds: float | None = None
    labs: dict[str, float] = {}


class Comparison(Stored):
    """The content of comparison.json. Without `folds`, the runs differ in their seeds."""

    plan: Plan
    folds: int | None
    rows: dict[str, ComparisonRow]
    ranking: Ranking | None
