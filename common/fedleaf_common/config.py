"""Settings and recipes, parsed once into frozen objects. Each default has its one home here."""

import difflib
import tomllib
from pathlib import Path
from typing import Any, Literal, Self, TypeVar, get_args

from pydantic import BaseModel, Field, ValidationError, field_validator, model_validator

from fedleaf_common.errors import FedleafError
from fedleaf_common.files import Record

RECIPES = Path(__file__).parent / "recipes"

R = TypeVar("R", bound=Record)


class MemberRecipe(Record):
    """One backbone of the ensemble. `tail_stages` counts the last stages (blocks, in a transformer) that train."""

    backbone: str = Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.]*$")
    size: int = Field(224, ge=32, le=1024)
    tail_stages: int = Field(1, ge=1)
    learning_rate: float = Field(5e-4, gt=0, le=0.1)


class Augmentation(Record):
    """How the cached views of a training photo differ. Each is also flipped and turned at random."""

    views: int = Field(2, ge=1, le=64)
    min_area: float = Field(0.6, gt=0, le=1)
    brightness: float = Field(0.15, ge=0, le=1)
    contrast: float = Field(0.15, ge=0, le=1)


class Training(Record):
    """A round is one pass over a lab's photos, stretched to `min_steps` or cut to `max_steps`."""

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


class Recipe(Record):
    members: tuple[MemberRecipe, ...] = Field(min_length=1)
    augmentation: Augmentation = Augmentation()
    training: Training = Training()

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        if len(set(self.backbones)) < len(self.members):
            raise ValueError("each backbone may appear only once in members")
        return self

    @property
    def backbones(self) -> list[str]:
        return [member.backbone for member in self.members]


class Privacy(Record):
    """A lab's own choices. `epsilon` switches differential privacy on."""

    local_heads: bool = False
    epsilon: float | None = Field(None, ge=0.2, le=100)
    delta: float = Field(1e-5, ge=1e-12, le=1e-3)


class Plan(Privacy):
    """The settings that decide a run's result, beside its recipe and photos."""

    rounds: int = Field(16, ge=1, le=10_000)
    seed: int = Field(0, ge=0)
    alone: bool = True
    labs_per_site: int = Field(1, ge=1, le=255)
    max_server_step: float = Field(4.0, ge=1, le=10)


class Machine(Record):
    """Where the pretrained weights are, and what to train on."""

    weights: Path | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    bfloat16: bool = True
    cache_gb: float = Field(4.0, ge=0)

    @field_validator("device", mode="before")
    @classmethod
    def _in_any_case(cls, value: object) -> str:
        return str(value).strip().casefold()


class Settings(Machine, Plan):
    """What `simulate --config` may hold."""

    recipe: str | None = None
    masking: bool = False

    @property
    def plan(self) -> Plan:
        return Plan(**self.model_dump(include=set(Plan.model_fields)))


def load_settings(file: Path | None, **options: object) -> Settings:
    """Read a config file, if any; each option that is not None overrides it. Paths are relative to the file."""
    values: dict[str, Any] = {}
    if file:
        saved = read_toml(Settings, file)
        values = saved.model_dump()
        values["recipe"] = saved.recipe and locate_recipe(saved.recipe, file.parent)
        values["weights"] = saved.weights and file.parent / saved.weights.expanduser()
    return validate(Settings, values | {k: v for k, v in options.items() if v is not None}, "The options")


def locate_recipe(name_or_file: str, folder: Path) -> str:
    """A built-in recipe's name as it is, or else the file that it names from `folder`."""
    return name_or_file if name_or_file.casefold() in _built_in() else str(folder / Path(name_or_file).expanduser())


def load_recipe(name_or_file: str) -> Recipe:
    path = _built_in().get(name_or_file.casefold(), Path(name_or_file))
    if not path.is_file():
        raise FedleafError(f"There is no recipe {name_or_file}. Give a TOML file, or one of: {', '.join(_built_in())}.")
    return read_toml(Recipe, path)


def read_toml(kind: type[R], path: Path) -> R:
    """Read a file that a user wrote. Keys may differ in letter case, and have `-` or a space for `_`."""
    try:
        data = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise FedleafError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise FedleafError(f"{path} is not UTF-8 text. Save it again with the encoding UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise FedleafError(
            f'{path} is not valid TOML: {error}. Write one key = value a line, with text in "straight quotes".'
        ) from error
    return validate(kind, _canonical_keys(kind, data, path), str(path))


def _built_in() -> dict[str, Path]:
    return {path.stem: path for path in sorted(RECIPES.glob("*.toml"))}


def _canonical_keys(kind: type[BaseModel], data: Any, path: Path) -> Any:
    if isinstance(data, list):
        return [_canonical_keys(kind, item, path) for item in data]
    if not isinstance(data, dict):
        return data
    result = {}
    for written, value in data.items():
        key = written.strip().casefold().replace("-", "_").replace(" ", "_")
        if key not in kind.model_fields:
            close = difflib.get_close_matches(key, kind.model_fields, n=1)
            hint = f" Did you mean {close[0]}?" if close else ""
            raise FedleafError(f"{path}: unknown key {written}.{hint} Valid here: {', '.join(kind.model_fields)}.")
        if key in result:
            raise FedleafError(f"{path}: the key {key} is given twice. Keep one.")
        annotation = kind.model_fields[key].annotation
        tables = [t for t in (annotation, *get_args(annotation)) if isinstance(t, type) and issubclass(t, BaseModel)]
        result[key] = _canonical_keys(tables[0], value, path) if tables else value
    return result


def validate(kind: type[R], data: object, source: str) -> R:
    """Check what a user gave, and name the first mistake."""
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(str(part + 1 if isinstance(part, int) else part) for part in first["loc"])
        problem = first["msg"].removeprefix("Value error, ")
        raise FedleafError(f"{source}: {where}{': ' if where else ''}{problem}. Correct it and run again.") from error
