"""Records as released versions stored them. `1/` is from a run of 0.1.0 on generated leaves."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from fedleaf_client.training import state as training_state
from fedleaf_common.classes import names
from fedleaf_common.results import LabOutcome, Results
from fedleaf_common.storage import files
from fedleaf_server import checkpoint
from fedleaf_simulations.run_folder import Manifest
from formats.comparing import holds
from scripted import CHANGE, PIN, Scripted, labs_named

STORED = Path(__file__).parent / "1"


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("run", Manifest),
        ("results", Results),
        ("outcome", LabOutcome),
        ("history", checkpoint.History),
        ("track", training_state._Log),
    ],
)
def test_format_1_opens_whole(name, kind):
    path = STORED / f"{name}.json"
    opened = files.load(kind, path)
    assert holds(opened.model_dump(mode="json"), json.loads(path.read_text()))


def test_a_format_1_checkpoint_resumes(tmp_path):
    history = json.loads((STORED / "history.json").read_text())
    history |= {"pins": {"net": PIN.model_dump()}, "delivered": [], "tuning": None, "finished": []}
    arrays = {"offsets/net": 3 * CHANGE, "trained": names.sketch(["earlier"])}
    safetensors.numpy.save_file(arrays, tmp_path / checkpoint.FILE_NAME, {"fedleaf": json.dumps(history)})
    labs = labs_named(["north", "south"])
    state = Scripted(tmp_path, labs, fault=lambda lab, step, _: (lab, step) == ("south", "round")).coordinate(rounds=4)
    assert np.allclose(state.current.offsets["net"], 4 * CHANGE, atol=1e-5)
    assert names.in_sketch("earlier", state.current.trained)
    assert (labs["north"].trained, labs["south"].delivered.contributed) == ([4], ("net",))
