"""What a model.onnx says about itself."""

from fedleaf_common.config.preprocessing import Preparation
from fedleaf_common.fusion.rules import Fusion
from fedleaf_common.lineage import Lineage
from fedleaf_common.results import CalibrationInfo, PooledGain, Source, SummedScore, TrainingMode
from fedleaf_common.storage.files import Checksummed, Record

KEY = "fedleaf"
INPUT = "photos"
PREPARED_INPUT = "prepared"
OUTPUT = "probabilities"
OUTPUTS = (OUTPUT, "strangeness", "heat")
HEAT_SIDE = 7


class ModelClass(Record):
    """One class of a model. `folders` lists every spelling that the lab's folders used for the class."""

    label: str
    folders: tuple[str, ...]
    source: Source


class Tested(Record):
    """A model's accuracy on its lab's test photos."""

    photos: int
    accuracy: float
    accuracy_interval: tuple[float, float]


class ModelCard(Record):
    """What the network's model tells someone who is no lab. It has no `crop` if its labs gave none.

    `run` is the digest of its run's calibration, which no other run has. `validation` and `gain` are summed over the
    labs, whatever their crops.
    """

    purpose: str
    crop: str | None
    run: str
    lineage: Lineage
    calibrating_labs: int
    validation: SummedScore | None
    gain: PooledGain | None
    limits: tuple[str, ...]
    not_tested: tuple[str, ...]


class Checksum(Record):
    """The checksum of a model file. Of the file's first `length` bytes, which are all but its metadata."""

    length: int
    crc32: int


class Metadata(Checksummed):
    """All that a model file says about itself.

    `classes` are the output's columns; `untrained` were wanted but no lab trained them, so they have none.

    The input is the upright RGB photo squeezed to `size` by `size` pixels, as uint8 (photos, size, size, 3). A model
    with a `preparation` takes the photo after that as its input "prepared", instead or as well. A model of format 1 has
    no `safeguards`, and its one output is not calibrated. `telling_background` means that the borders of the lab's
    photos gave their classes away. Only the network's model has a `card`.
    """

    format: int = 4
    classes: tuple[ModelClass, ...]
    untrained: tuple[ModelClass, ...]
    size: int
    sure_from: float = 0.6
    kind: TrainingMode
    backbones: tuple[str, ...]
    fusion: Fusion
    generated: bool
    preparation: Preparation | None = None
    crops: tuple[str, ...] = ()
    safeguards: CalibrationInfo | None = None
    tested: Tested | None = None
    checksum: Checksum | None = None
    int8: bool = False
    telling_background: bool = False
    card: ModelCard | None = None
