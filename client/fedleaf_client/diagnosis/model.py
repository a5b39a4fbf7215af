"""An exported model on onnxruntime."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime

from fedleaf_client.diagnosis.metadata import INPUT, KEY, OUTPUT, Metadata
from fedleaf_client.photos import folders
from fedleaf_client.photos.decode import UnreadablePhotoError, decode, to_input
from fedleaf_common import files
from fedleaf_common.arrays import Floats, Pixels
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress


@dataclass(frozen=True)
class Diagnosis:
    """`sure` means that the top probability reaches the model's threshold. It does not mean the photo shows a leaf."""

    photo: str
    label: str
    probabilities: dict[str, float]
    sure: bool


class Model:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        path = Path(path)
        if not path.is_file():
            raise FedleafError(f"There is no model file at {path}. A run leaves one at RUN/labs/<lab>/model.onnx.")
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        try:
            self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
            text = self._session.get_modelmeta().custom_metadata_map[KEY]
        except Exception as error:  # onnxruntime's errors share no narrower base class
            raise FedleafError(
                f"{path} is damaged or is no fedleaf model. Copy model.onnx from the run again."
            ) from error
        self.metadata = files.parse(Metadata, text, path)
        self.labels = [model_class.label for model_class in self.metadata.classes]

    def predict(self, photo: str | os.PathLike[str]) -> Diagnosis:
        """Diagnose one photo file. Raises FedleafError if it cannot be read."""
        row = self.probabilities(Path(photo))
        return Diagnosis(
            photo=folders.printable(os.fspath(photo)),
            label=self.labels[row.argmax()],
            probabilities=dict(zip(self.labels, row.tolist(), strict=True)),
            sure=bool(row.max() >= self.metadata.sure_from),
        )

    def predict_all(self, paths: Iterable[Path], progress: Progress) -> tuple[list[Diagnosis], list[FedleafError]]:
        """Diagnose photos and folders of photos. A file that cannot be read costs only its own answer."""
        photos, diagnoses = folders.expand(paths), []
        unread: list[FedleafError] = []
        with progress.bar("Diagnosing", len(photos)) as advance:
            for photo in photos:
                try:
                    diagnoses.append(self.predict(photo))
                except UnreadablePhotoError as error:
                    unread.append(error)
                advance()
        return diagnoses, unread

    def probabilities(self, photo: Path) -> Floats:
        inputs = {port.name: self._pixels(photo, port.name)[None] for port in self._session.get_inputs()}
        return np.asarray(self._session.run([OUTPUT], inputs)[0][0])

    def _pixels(self, photo: Path, name: str) -> Pixels:
        size, preparation = self.metadata.size, self.metadata.preparation
        if name == INPUT or preparation is None:
            return to_input(decode(photo, size), size)
        from fedleaf_client.pictures.preparation import prepare  # OpenCV and SciPy, which other models do without.

        return prepare(decode(photo, preparation.size), preparation)
