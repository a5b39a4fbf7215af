"""What a model.onnx says about itself."""

from fedleaf_common.files import Record, Stored
from fedleaf_common.fusion import Fusion
from fedleaf_common.results import Kind, Source
from fedleaf_common.stages import Preparation

KEY = "fedleaf"
INPUT = "photos"
PREPARED_INPUT = "prepared"
OUTPUT = "probabilities"


class ModelClass(Record):
    """`folders` lists every spelling that the lab's folders used for the class."""

    label: str
    folders: tuple[str, ...]
    source: Source


class Metadata(Stored):
    """`classes` are the output's columns; `untrained` were wanted but no lab trained them, so they have none.

    The input is the upright RGB photo squeezed to `size` by `size` pixels, as uint8 (photos, size, size, 3).
    A model with a `preparation` takes the photo after that as its input "prepared", instead or as well.
    """

    format: int = 2
    classes: tuple[ModelClass, ...]
    untrained: tuple[ModelClass, ...]
    size: int
    sure_from: float = 0.6
    kind: Kind
    backbones: tuple[str, ...]
    fusion: Fusion
    generated: bool
    preparation: Preparation | None = None
