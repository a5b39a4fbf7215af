"""The shared model of a finished run, from its checkpoint."""

from fedleaf_common.config.ensemble_spec import OWN, common_part
from fedleaf_common.config.recipe import Recipe
from fedleaf_common.lineage import Lineage
from fedleaf_common.results import SummedScore
from fedleaf_common.shared_model import SharedModel
from fedleaf_common.updates import OFFSET
from fedleaf_server.checkpoint import Checkpoint


def shared_model(state: Checkpoint, recipe: Recipe, lineage: Lineage) -> SharedModel:
    """Return the shared model of a run under the federation's recipe.

    Labs with recipes of their own show the shared members plain photos, so the model does too if they are the most.
    """
    history = state.history
    with_own_recipe = sum(OWN in enrolled.profile.members for enrolled in history.labs.values())
    if 2 * with_own_recipe > len(history.labs):
        recipe = common_part(recipe) or recipe
    right, scored = history.final_score
    return SharedModel(
        recipe=recipe,
        pins={name: state.digests[name] for name in history.naming},
        offsets={name: state.current.offsets[name].astype(OFFSET) for name in history.naming},
        trained=state.current.trained,
        calibration=history.calibration,
        score=SummedScore(after=history.after, right=right, scored=scored) if scored > 0 else None,
        gain=history.gain,
        lineage=lineage,
    )
