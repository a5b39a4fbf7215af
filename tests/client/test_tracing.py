"""Traces that modules of one structure share."""

import numpy as np
import pytest
import torch
from torch import nn

from fedleaf_client.diagnosis.model_file import session_of
from fedleaf_client.models import tracing

pytestmark = pytest.mark.slow


class Head(nn.Module):
    def __init__(self, classes, scale=1.0):
        super().__init__()
        self.linear = nn.Linear(4, classes)
        self.scale = scale

    def forward(self, inputs):
        return (self.scale * self.linear(inputs[0])).softmax(-1)


@pytest.fixture
def traces(monkeypatch):
    made = []
    monkeypatch.setattr(tracing, "_by_torchscript", None)  # Only its successor leaves sizes open.
    trace = tracing._trace
    monkeypatch.setattr(tracing, "_trace", lambda *given, **options: made.append(1) or trace(*given, **options))
    monkeypatch.setattr(tracing, "_traces", {})
    return made


def check(module):
    values = torch.randn(5, 4, generator=torch.Generator().manual_seed(0))
    graph = tracing.graph_of(module, {"values": values[:2]}, ["answer"], resizable=True)
    session = session_of(tracing.model_of(graph).SerializeToString())
    expected = module([values]).detach().numpy()
    assert session.get_outputs()[0].shape[1:] == list(expected.shape[1:])
    np.testing.assert_allclose(session.run(None, {"values": values.numpy()})[0], expected, atol=1e-5)


def test_heads_of_any_number_of_classes_share_a_trace_but_other_settings_do_not(traces):
    for classes in (3, 7, 2):
        check(Head(classes))
    assert len(traces) == 1
    check(Head(3, scale=2.0))
    assert len(traces) == 2


def test_a_size_that_the_code_fixes_gets_its_own_trace(traces):
    class Counting(Head):
        def forward(self, inputs):
            return self.linear(inputs[0]) / len(self.linear.bias)

    for classes in (3, 4, 3):
        check(Counting(classes))
    assert len(traces) == 2


@pytest.mark.parametrize(("package", "expected"), [("fedleaf_client.heads", 1), ("notebook", 2)])
def test_a_later_process_reuses_a_trace_unless_it_is_of_a_users_code(traces, monkeypatch, tmp_path, package, expected):
    monkeypatch.setenv("FEDLEAF_CACHE", str(tmp_path))
    monkeypatch.setattr(Head, "__module__", package)
    for _ in range(2):
        check(Head(3))
        tracing._traces.clear()
    assert len(traces) == expected


def test_a_layer_that_serves_twice_and_a_tied_weight_are_traced_and_left_whole(traces):
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            shared = nn.Linear(4, 4)
            tied = nn.Linear(4, 4)
            tied.weight = shared.weight
            self.layers = nn.Sequential(shared, nn.Sequential(shared), tied)

        def forward(self, inputs):
            return self.layers(inputs[0])

    for _ in range(2):
        check(Twice())
    assert len(traces) == 1


class Unscriptable(nn.Module):
    """The TorchScript exporter cannot take a size that is read from a tensor here."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def forward(self, inputs):
        return [nn.functional.layer_norm(self.layer(inputs[0]), inputs[0].shape[-1:])]


@pytest.mark.slow
def test_a_module_that_only_the_newer_exporter_takes_is_traced_without_a_word(capfd):
    graph = tracing.graph_of(Unscriptable().eval(), {"rows": torch.zeros(2, 3)}, ["out"])
    assert "LayerNormalization" in [node.op_type for node in graph.node]
    assert capfd.readouterr().out == ""
