"""Federated learning for crop disease.

import fedleaf
model = fedleaf.load("run/labs/north/model.onnx")
print(model.predict("leaf.jpg").label)
"""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from fedleaf_common.errors import FedleafError

if TYPE_CHECKING:
    from fedleaf_client.diagnosis.model import Model
    from fedleaf_common.reports.evaluation import Assessment

__all__ = ["FedleafError", "evaluate", "load"]


def load(model: str | os.PathLike[str]) -> "Model":
    """Open a lab's model.onnx. Needs neither PyTorch nor a network."""
    from fedleaf_client.diagnosis.model import Model

    return Model(model)


def evaluate(model: "Model", photos: str | os.PathLike[str]) -> "Assessment":
    """Score a model on a folder of class folders, without the photos that it is known to have trained on."""
    from fedleaf_client.diagnosis.assessment import assess
    from fedleaf_common.progress import Progress

    return assess(model, Path(photos), Progress())
