"""An exported model on onnxruntime."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from fedleaf_client.data.decoding.decode import UnreadablePhotoError, decode, from_image, to_input
from fedleaf_client.diagnosis import answers, given, model_file
from fedleaf_client.diagnosis.answers import Diagnosis, Doubt
from fedleaf_client.diagnosis.given import Given
from fedleaf_client.diagnosis.metadata import INPUT, PREPARED_INPUT
from fedleaf_client.imaging import overlays
from fedleaf_client.imaging.preparation import framed, prepare
from fedleaf_client.imaging.segmentation import segment
from fedleaf_common.arrays import Floats
from fedleaf_common.errors import FedleafError


class Reading(NamedTuple):
    """The graph's outputs for one photo. `heat` covers the `picture`, and a model of format 1 gives none."""

    picture: Image.Image
    probabilities: Floats
    strangeness: float
    heat: Floats | None


class Model:
    """A lab's trained model, ready to diagnose photos. `fedleaf.load` opens one."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._session, self.metadata = model_file.open_model(self.path)
        self._inputs = {port.name for port in self._session.get_inputs()}
        self.labels = [model_class.label for model_class in self.metadata.classes]
        self.unverified = [known.label for known in self.metadata.classes if known.source == "other_labs"]

    def predict(self, photo: Given) -> Diagnosis:
        """Diagnose one photo: a file, a PIL image or an RGB array. Raises FedleafError if it cannot be read."""
        reading = self.read(given.source_of(photo))
        return self.diagnosis(given.name_of(photo, "photo"), reading)

    def predict_plant(self, photos: Iterable[Given]) -> Diagnosis:
        """One diagnosis from several photos of one plant. Unreadable ones are set aside, unless all are."""
        one_array = isinstance(photos, np.ndarray) and photos.dtype.kind in "uif" and photos.ndim < 4
        if one_array or isinstance(photos, str) or not isinstance(photos, Iterable):
            raise FedleafError("predict_plant takes a list of photos. For a single one, use predict.")
        diagnoses = []
        unread = []
        for number, photo in enumerate(photos, 1):
            source = given.source_of(photo)
            name = given.name_of(photo, f"photo {number}")
            try:
                diagnoses.append(self.diagnosis(name, self.read(source)))
            except UnreadablePhotoError as error:
                diagnoses.append(Diagnosis(name, error=error.reason))
                unread.append(error)
        if len(unread) == len(diagnoses):
            raise unread[0] if unread else FedleafError("The list of photos is empty. Give at least one.")
        return self.combine(", ".join(diagnosis.photo for diagnosis in diagnoses), diagnoses)

    def heat_map(self, photo: Given) -> Image.Image:
        """The photo, coloured where it speaks for the answer."""
        return self.overlay(self.read(given.source_of(photo)))

    def probabilities(self, photo: Path) -> Floats:
        """The calibrated probability of each of `labels`."""
        return self.read(photo).probabilities

    def read(self, photo: Path | Image.Image, content: bytes | None = None) -> Reading:
        """Run the graph on a photo.

        Always one photo at a time, so that no score depends on which others came with it.
        """

        def upright(size: int) -> Image.Image:
            return from_image(photo, size) if isinstance(photo, Image.Image) else decode(photo, size, content)

        size = self.metadata.size
        preparation = self.metadata.preparation
        inputs = {}
        if preparation and PREPARED_INPUT in self._inputs:
            picture = upright(preparation.size)
            inputs[PREPARED_INPUT] = prepare(picture, preparation)[None]
            picture = framed(picture, preparation)
        if INPUT in self._inputs:
            picture = upright(size)
            inputs[INPUT] = to_input(picture, size)[None]
        probabilities, *more = (output[0] for output in self._session.run(None, inputs))
        if not np.isfinite(probabilities).all():
            raise model_file.damaged(self.path)
        return Reading(picture, probabilities, float(more[0]) if more else 0, more[1] if more else None)

    def diagnosis(self, photo: str, reading: Reading) -> Diagnosis:
        """The answer that a reading gives."""
        label = self.labels[reading.probabilities.argmax()]
        familiar = reading.strangeness <= 1
        sure = bool(answers.is_sure(reading.probabilities, np.array(reading.strangeness), self.metadata.sure_from))
        doubt: Doubt | None = None if sure else "unclear" if familiar else "unfamiliar"
        return Diagnosis(
            photo=photo,
            label=label,
            probabilities=dict(zip(self.labels, reading.probabilities.tolist(), strict=True)),
            sure=sure,
            doubt=doubt,
            unverified=label in self.unverified,
            affected=segment(np.asarray(reading.picture)).affected if familiar else None,
        )

    def combine(self, plant: str, diagnoses: Sequence[Diagnosis]) -> Diagnosis:
        """One answer for a plant, from those for its photos."""
        return answers.combine(plant, diagnoses, self.metadata.sure_from, self.unverified)

    def overlay(self, reading: Reading) -> Image.Image:
        """A reading's picture under its heat map."""
        self.require_heat()
        return overlays.heat_overlay(reading.picture, np.asarray(reading.heat))

    def require_heat(self) -> None:
        """Refuse a model that gives no heat map."""
        if not self.metadata.safeguards:
            raise FedleafError(f"{self.path} is from fedleaf 0.1.0, and has no heat map. Train it again to get one.")
