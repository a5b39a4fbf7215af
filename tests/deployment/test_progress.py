"""What the server tells labs of a run's progress, and whose work it counts."""

import numpy as np

from fedleaf_client import app
from fedleaf_common.protocol import messages
from fedleaf_server.app import last_requests
from scripted import Scripted, labs_named


def test_a_lab_is_told_each_round_with_the_latest_summed_score(tmp_path):
    lines = []

    def note(request, arrays):
        lines.append(app._phase(request, 3))
        return arrays

    labs = labs_named("abc", score=lambda offsets: (3, 4) if offsets else (0, 0))
    labs["a"].alter = note
    state = Scripted(tmp_path, labs, masked=True).coordinate(rounds=3)
    score = "Summed validation accuracy after round {}: 75.0% of 12 photos."
    assert lines == ["Round 1 of 3.", "Round 2 of 3.", f"Round 3 of 3. {score.format(1)}"]
    assert app._phase(last_requests(state, "a")[1], 3) == f"Testing and exporting. {score.format(3)}"


def test_the_last_requests_are_those_that_a_lab_gets_from_a_running_server(tmp_path):
    labs = labs_named("abc")
    delivery, finish = last_requests(Scripted(tmp_path, labs).coordinate(), "a")
    for field in messages.Deliver.model_fields:
        np.testing.assert_equal(getattr(delivery, field), getattr(labs["a"].delivered, field))
    assert finish.work == {"a": 2, "b": 2, "c": 2}
