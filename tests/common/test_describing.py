"""Settings as text: equal values read the same, and different ones differently."""

from dataclasses import make_dataclass

import numpy as np
import pytest
import torch

from fedleaf_common.describing import described

Options = make_dataclass("Options", ["rate"])


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x,
        lambda x: [x] * 100,
        lambda x: {"rates": {x, 7}},
        np.float32,
        lambda x: np.append(np.zeros(5000), x),
        lambda x: torch.tensor([x], requires_grad=True),
        Options,
        lambda x: lambda step: x * step,
        lambda x: eval(f"lambda step: {x} * step"),
    ],
)
def test_a_description_depends_on_the_value_alone(make):
    assert described(make(0.5)) == described(make(0.5)) != described(make(0.25))
