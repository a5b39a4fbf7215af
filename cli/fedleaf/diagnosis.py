"""The part of the Python API that needs no training library: using a model, and checking photos."""

from pathlib import Path
from typing import TYPE_CHECKING

from fedleaf.settings import AnyPath

if TYPE_CHECKING:
    from fedleaf_client.diagnosis.model import Model
    from fedleaf_client.inspection.findings import Findings
    from fedleaf_common.reports.evaluation import Assessment


def load(model: AnyPath) -> "Model":
    """Open a lab's model.onnx. Needs neither PyTorch nor a network."""
    from fedleaf_client.diagnosis.model import Model

    return Model(Path(model).expanduser())


def evaluate(model: "Model", photos: AnyPath) -> "Assessment":
    """Score a model on a folder of class folders, without the photos that it is known to have trained on."""
    from fedleaf_client.diagnosis.assessment import assess
    from fedleaf_common.progress import LOGGER, Progress

    return assess(model, Path(photos).expanduser(), Progress(LOGGER))


def inspect(photos: AnyPath, *, crop: str | None = None, classes: AnyPath | None = None) -> "Findings":
    """Check a lab's photos, and return the record that `fedleaf inspect --json` prints. It writes no page.

    `classes` is the coordinator's list of agreed classes. If the lab cannot train, the record's `problem` says why.
    """
    from fedleaf_client.inspection import findings
    from fedleaf_common.classes.class_list import read_class_list
    from fedleaf_common.progress import LOGGER, Progress

    agreed = read_class_list(Path(classes).expanduser()).classes if classes else ()
    return findings.inspect(Path(photos).expanduser(), crop, agreed, Progress(LOGGER)).findings
