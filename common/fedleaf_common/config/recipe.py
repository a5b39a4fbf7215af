"""A recipe: preprocessing, augmentation, balancing, backbones, head and fusion, declared as data."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from fedleaf_common.config.preprocessing import LeafCrop, Preparation, Stage
from fedleaf_common.config.user_files import read_toml
from fedleaf_common.errors import FedleafError
from fedleaf_common.fusion.metaheuristics import Optimiser
from fedleaf_common.fusion.rules import ChoosableRule
from fedleaf_common.storage.files import Record

RECIPES = Path(__file__).parent / "recipes"
ECNN = "ecnn"
"""The one backbone that is our own code, and starts untrained."""

Layers = Annotated[tuple[Annotated[int, Field(ge=1, le=4096)], ...], Field(max_length=8)]


BackboneName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.]*$", max_length=100)]
Side = Annotated[int, Field(ge=32, le=1024)]
USUAL_ROUNDS = 16
MAX_ROUNDS = 10_000


class _Digested(Record):
    """A record whose digest is stored and signed. Its `later_fields` are left out of its JSON at their defaults."""

    later_fields: ClassVar[tuple[str, ...]]

    @model_serializer(mode="wrap")
    def _later_fields_only_if_set(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        unset = {name for name in self.later_fields if getattr(self, name) == type(self).model_fields[name].default}
        return {name: value for name, value in dump(self).items() if name not in unset}


class Joined(Record):
    """A further backbone whose features join those of a solved member's own."""

    backbone: BackboneName
    size: Side = 224


class MemberRecipe(_Digested):
    """One model of the ensemble. `tail_stages` counts its network's last stages (a transformer's blocks) that train.

    `whole` trains all of the network instead, and `frozen` none of it. `max_weights` bounds the weights that train,
    and so a round's traffic. `layers` replaces the head's for this member.

    A `solved` member stays frozen, and labs solve its projection by least squares, on its features and those of the
    `joined` backbones. It is solved on the first `views` of each photo. The higher its `ridge`, the less it keeps of
    single photos. Any other member may have its projection solved for the first `solved_rounds`, and then train.
    """

    later_fields = ("frozen", "solved", "joined", "ridge", "views", "solved_rounds")

    backbone: BackboneName
    size: Side = 224
    tail_stages: int = Field(1, ge=1)
    learning_rate: float = Field(5e-4, gt=0, le=0.1)
    layers: Layers | None = None
    whole: bool = False
    max_weights: int | None = Field(None, ge=1)
    frozen: bool = False
    solved: bool = False
    joined: tuple[Joined, ...] = Field((), max_length=4)
    ridge: float = Field(0.4, ge=0.05, le=100)
    views: int = Field(1, ge=1, le=64)
    solved_rounds: int = Field(0, ge=0)

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if self.whole and self.max_weights:
            raise ValueError("whole trains every weight, so it cannot go with max_weights")
        if (self.joined or self.views > 1) and not self.solved:
            raise ValueError(f"{'joined' if self.joined else 'views'} needs solved = true")
        if self.solved and (
            self.whole or self.max_weights or self.frozen or self.solved_rounds or self.tail_stages > 1
        ):
            raise ValueError(
                "a solved member trains no tail, so it takes no whole, max_weights, frozen, tail_stages or "
                "solved_rounds. To start solved and then train, give solved_rounds without solved"
            )
        return self

    @property
    def networks(self) -> list["MemberRecipe"]:
        """The member once for each of its backbones, with that one's name and size."""
        return [self, *(self.model_copy(update=dict(joined)) for joined in self.joined)]

    @property
    def side(self) -> int:
        """The largest size at which any of its backbones takes a picture."""
        return max(network.size for network in self.networks)


class Augmentation(_Digested):
    """How the cached views of a training photo differ. The first is always the plain one.

    crop: a random crop of at least `min_area`, flips, quarter turns, `brightness` and `contrast`. With `colour`,
        also another camera's saturation, hue and white balance.
    affine: the same crop, `flips`, and `rotate` and `shear` in degrees, `zoom` and `shift` as shares.
    gloar: the jute paper's transform, which sets its own strength.
    """

    later_fields = ("colour",)

    kind: Literal["crop", "affine", "gloar"] = "crop"
    views: int = Field(2, ge=1, le=64)
    min_area: float = Field(0.6, gt=0, le=1)
    brightness: float = Field(0.15, ge=0, le=1)
    contrast: float = Field(0.15, ge=0, le=1)
    flips: Literal["none", "horizontal", "both"] = "horizontal"
    rotate: float = Field(0, ge=0, le=180)
    shear: float = Field(0, ge=0, le=45)
    zoom: float = Field(0, ge=0, le=0.5)
    shift: float = Field(0, ge=0, le=0.5)
    colour: float = Field(0, ge=0, le=1)


class Balance(Record):
    """How each class is filled to the size of the largest: with tiles of its photos, then with SMOTE's blends."""

    tiles: bool = False
    smote: bool = False


class Training(Record):
    """The settings of a round: one pass over a lab's photos, stretched to `min_steps` or cut to `max_steps`."""

    batch_size: int = Field(16, ge=1, le=1024)
    min_steps: int = Field(4, ge=1)
    max_steps: int = Field(24, ge=1, le=256)
    projection_learning_rate: float = Field(3e-4, gt=0, le=0.1)
    dropout: float = Field(0.2, ge=0, lt=1)
    label_smoothing: float = Field(0.1, ge=0, lt=1)

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min_steps > self.max_steps:
            raise ValueError(f"min_steps ({self.min_steps}) must not exceed max_steps ({self.max_steps})")
        return self


class Head(Record):
    """Name anchors, or a head that each lab fits on the final backbones, and keeps.

    An epoch is one pass over the photos, stretched to `epoch_steps` batches. The rate halves after `plateau` epochs
    without a better validation loss, and fitting stops after `patience`; 0 switches either off. `fine_tune` also trains
    the lab's own copy of the tail. ISSAE sets its own sizes and rate, in `evaluations` tries of PPBO.
    """

    kind: Literal["anchors", "dense", "issae"] = "anchors"
    concatenate: bool = False
    layers: Layers = ()
    batch_norm: Literal["none", "input", "hidden"] = "none"
    dropout: float = Field(0, ge=0, lt=1)
    dropout_after: Literal["each", "last"] = "each"
    l2: float = Field(0, ge=0, le=1)
    focal: float = Field(0, ge=0, le=5)
    class_weights: bool = False
    optimiser: Literal["adam", "rmsprop"] = "adam"
    learning_rate: float = Field(1e-3, gt=0, le=0.1)
    batch_size: int = Field(32, ge=2, le=1024)
    epochs: int = Field(50, ge=1, le=1000)
    epoch_steps: int = Field(1, ge=1, le=1000)
    plateau: int = Field(0, ge=0)
    patience: int = Field(0, ge=0)
    fine_tune: bool = False
    evaluations: int = Field(60, ge=1, le=510)


class FusionRecipe(Record):
    """How the members' answers become one.

    With "auto", the soft vote stands unless a rule clearly beats it. `optimiser` searches the members' weights.
    """

    rule: Literal["auto", ChoosableRule] = "auto"
    optimiser: Literal[Optimiser, "none"] = "irv-wsa"


class Recipe(_Digested):
    """A whole way of learning from photos.

    `size` is the side at which photos are preprocessed, by default the largest member's. `frozen` freezes all members.
    A run has `rounds` unless it is given another number.
    """

    later_fields = ("rounds",)

    members: tuple[MemberRecipe, ...] = Field(min_length=1)
    preprocess: tuple[Stage, ...] = Field((), max_length=32)
    size: Side | None = None
    frozen: bool = False
    augmentation: Augmentation = Augmentation()
    balance: Balance = Balance()
    training: Training = Training()
    head: Head = Head()
    fusion: FusionRecipe = FusionRecipe()
    rounds: int = Field(USUAL_ROUNDS, ge=1, le=MAX_ROUNDS)

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        head = self.head
        distinct = {(member.backbone, member.solved) for member in self.members}
        problems = {
            "each backbone may appear only once in members, or once solved and once not": len(distinct)
            < len(self.members),
            "members.views must not exceed augmentation.views": any(
                m.views > self.augmentation.views for m in self.members
            ),
            'a solved member needs head.kind "anchors"': head.kind != "anchors" and any(m.solved for m in self.members),
            "leaf_crop must be the first stage of preprocess": any(
                isinstance(s, LeafCrop) for s in self.preprocess[1:]
            ),
            'head.concatenate needs head.kind "dense" or "issae"': head.concatenate and head.kind == "anchors",
            'members.layers needs head.kind "dense", without concatenate': any(m.layers for m in self.members)
            and (head.kind != "dense" or head.concatenate),
            'head.fine_tune needs head.kind "dense", without concatenate or frozen': head.fine_tune
            and (head.kind != "dense" or head.concatenate or self.frozen or any(m.frozen for m in self.members)),
            f"{ECNN} starts untrained, so it needs head.fine_tune and tail_stages = 3": any(
                network.backbone == ECNN and not (head.fine_tune and network.tail_stages == 3)
                for member in self.members
                for network in member.networks
            ),
        }
        for problem, found in problems.items():
            if found:
                raise ValueError(problem)
        return self

    def as_trained(self, member: MemberRecipe) -> MemberRecipe:
        """One of the members as it trains: with no tail stages if it is solved, or frozen in either way."""
        if member.solved:
            return member.model_copy(update={"tail_stages": 0})
        return member.model_copy(update={"frozen": True, "tail_stages": 0}) if self.frozen or member.frozen else member

    @property
    def backbones(self) -> list[str]:
        """The names of the members' backbones, each once."""
        return list(dict.fromkeys(network.backbone for member in self.members for network in member.networks))

    @property
    def preparation(self) -> Preparation:
        """The way from a photo to the members' input."""
        return Preparation(size=self.size or max(member.side for member in self.members), stages=self.preprocess)


def built_in() -> dict[str, Path]:
    """The files of the built-in recipes, by name."""
    return {path.stem: path for path in sorted(RECIPES.glob("*.toml"))}


def locate_recipe(name_or_file: str, folder: Path) -> str:
    """A built-in recipe's name as it is, or else the file that it names from `folder`."""
    return (
        name_or_file
        if name_or_file.casefold() in (*built_in(), "none")
        else str(folder / Path(name_or_file).expanduser())
    )


def recipe_file(name_or_file: str) -> Path:
    """The file of a built-in recipe's name, or the file that is named."""
    path = built_in().get(name_or_file.casefold(), Path(name_or_file))
    if not path.is_file():
        raise FedleafError(f"There is no recipe {name_or_file}. Give a TOML file, or one of: {', '.join(built_in())}.")
    return path


def load_recipe(name_or_file: str) -> Recipe:
    """The recipe of a built-in name or a TOML file."""
    return read_toml(Recipe, recipe_file(name_or_file))
