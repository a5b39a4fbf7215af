"""Settings, parsed once into frozen objects. Each default has its one home here."""

import re
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, field_validator

from fedleaf_common.config.experiment import Experiment
from fedleaf_common.config.recipe import MAX_ROUNDS, USUAL_ROUNDS, Recipe, locate_recipe
from fedleaf_common.config.user_files import read_toml, validate
from fedleaf_common.storage.files import Record

_MORE_GB_THAN_ANY_DISK = 1e9


class Privacy(Record):
    """A lab's own choices. `epsilon` switches differential privacy on."""

    local_heads: bool = False
    epsilon: float | None = Field(None, ge=0.2, le=100)
    delta: float = Field(1e-5, ge=1e-12, le=1e-3)


class Plan(Privacy, Experiment):
    """The settings that decide a run's result, beside its recipe and photos.

    `strategy` names one of Flower's strategies, and `strategy_options` sets its options. Without one, the server
    lengthens the labs' mean update by a factor of up to `max_server_step`.
    """

    rounds: int = Field(USUAL_ROUNDS, ge=1, le=MAX_ROUNDS)
    seed: int = Field(0, ge=0)
    alone: bool = True
    max_server_step: float = Field(4.0, ge=1, le=10)
    strategy: str | None = None
    strategy_options: dict[str, float] = {}

    @field_validator("strategy", mode="before")
    @classmethod
    def _name_in_any_spelling(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        name = re.sub(r"[-_\s]", "", value).casefold()
        return None if name == "default" else name

    @field_validator("strategy_options", mode="before")
    @classmethod
    def _options_as_typed(cls, value: object) -> object:
        """Take a table, or the command line's list of KEY=VALUE."""
        if isinstance(value, list | tuple):
            if not all("=" in str(option) for option in value):
                raise ValueError("write each option as KEY=VALUE, such as eta=0.003")
            value = dict(str(option).split("=", 1) for option in value)
        if isinstance(value, dict):
            return {str(key).strip().casefold().replace("-", "_"): number for key, number in value.items()}
        return value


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

    @field_validator("cache_gb")
    @classmethod
    def _within_any_disk(cls, value: float) -> float:
        return min(value, _MORE_GB_THAN_ANY_DISK)


class Settings(Machine, Plan):
    """All the settings of a simulation, which `simulate --config` may hold."""

    recipe: str | None = None
    common: str | None = None
    masking: bool = False
    export: bool = True
    ray: bool = False
    ray_address: str | None = None
    ray_cpus: int = Field(2, ge=1)

    @property
    def on_ray(self) -> bool:
        """Whether the labs run on Flower's Ray runtime."""
        return self.ray or self.ray_address is not None

    def with_rounds_of(self, recipe: Recipe) -> Self:
        """These settings with the rounds of a recipe, unless they were given their own."""
        return self if "rounds" in self.model_fields_set else self.model_copy(update={"rounds": recipe.rounds})

    @property
    def plan(self) -> Plan:
        """The part of the settings that is stored with a run."""
        return Plan(**self.model_dump(include=set(Plan.model_fields)))


def given_settings(kind: type[Machine], file: Path | None, **options: object) -> dict[str, Any]:
    """Return the settings in a config file, and over them each option that is not None. Paths start at the file."""
    values: dict[str, Any] = {}
    if file:
        values = read_toml(kind, file).model_dump(exclude_unset=True)
        values |= {key: locate_recipe(values[key], file.parent) for key in ("recipe", "common") if values.get(key)}
        if values.get("weights"):
            values["weights"] = file.parent / values["weights"].expanduser()
    return values | {key: value for key, value in options.items() if value is not None}


def load_settings(file: Path | None, **options: object) -> Settings:
    """Return the checked settings of a simulation, from a config file and the options given beside it."""
    return validate(Settings, given_settings(Settings, file, **options), "The options")
