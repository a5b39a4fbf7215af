"""All that a lab decides on its validation photos: the fusion, the temperature, and federated or alone."""

from collections.abc import Mapping
from dataclasses import dataclass

from fedleaf_client.ensemble import model_choice
from fedleaf_client.ensemble.members import Ensemble, choose_fusion
from fedleaf_client.ensemble.model_choice import CalibratedEnsemble
from fedleaf_common.arrays import Flags
from fedleaf_common.config.ensemble_spec import EnsembleSpec
from fedleaf_common.fusion.calibration import ANCHOR_TEMPERATURE
from fedleaf_common.fusion.rules import Fusion
from fedleaf_common.results import Choice, NetworkCalibration, TrainingMode, Tuning


@dataclass(frozen=True)
class Selection:
    """The calibrated `contenders`, and the `choice` between them. `right` marks each one's validation photos.

    `tuned` holds the fusions that the server tried, by name. Where those do not suit the lab it is empty, and
    `fusion_chosen_here` names the federated model's fusion.
    """

    contenders: dict[TrainingMode, CalibratedEnsemble]
    choice: Choice
    right: dict[TrainingMode, Flags]
    tuned: dict[str, Fusion]
    fusion_chosen_here: str | None

    @property
    def selected(self) -> CalibratedEnsemble:
        """The contender to export."""
        return self.contenders[self.choice.exported]


def select(ensembles: Mapping[TrainingMode, Ensemble], tuning: Tuning, network: NetworkCalibration | None) -> Selection:
    """Fuse and calibrate each ensemble, and choose between them. No test photo is looked at.

    The federated one's temperature starts from the `network`'s, if that is of the same members and fusion.
    """
    federated = ensembles["federated"]
    trainer = federated.trainer
    spec = federated.spec
    tuned = _tuned_fusions(tuning, spec)
    modest = spec.solved or any(spec.recipe_of(name).training.label_smoothing for name in spec.anchored)
    contenders: dict[TrainingMode, CalibratedEnsemble] = {}
    right: dict[TrainingMode, Flags] = {}
    chosen_here: dict[TrainingMode, str] = {}
    for mode, ensemble in ensembles.items():
        scores = ensemble.validation()
        if mode == "federated" and tuned:
            fusion = tuned[tuning.chosen]
        else:
            best = choose_fusion(spec.members, scores, spec.fusion, trainer)
            fusion = best.fusion
            chosen_here[mode] = best.name
        right[mode] = model_choice.right(fusion, scores)
        usual = ANCHOR_TEMPERATURE if modest else 1
        if mode == "federated" and network and (list(network.members), network.fusion) == (spec.members, fusion):
            usual = network.temperature
        contenders[mode] = CalibratedEnsemble.calibrated(fusion, ensemble.predictable, scores, usual)
    gains_classes = federated.predictable != trainer.own
    choice = model_choice.choose(right["federated"], right.get("alone"), gains_classes=gains_classes)
    return Selection(contenders, choice, right, tuned, chosen_here.get("federated"))


def _tuned_fusions(tuning: Tuning, spec: EnsembleSpec) -> dict[str, Fusion]:
    """The server's fusions, if they are of this lab's members and, for a named rule, rest on some photos."""
    fits = tuning.backbones == spec.members and (spec.fusion.rule == "auto" or tuning.trials[0].photos > 0)
    return {trial.name: trial.fusion for trial in tuning.trials} if fits else {}
