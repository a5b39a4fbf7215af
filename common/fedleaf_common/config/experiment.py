"""The settings that only a simulation has: how photos are dealt to labs, who turns up, and which baseline trains."""

from pathlib import PurePath
from typing import Any, Literal, Self

from pydantic import Field, SerializerFunctionWrapHandler, field_validator, model_serializer, model_validator

from fedleaf_common.storage.files import Record

Partition = Literal["even", "dirichlet", "quantity", "lacking"]
Baseline = Literal["fedleaf", "alone", "pooled", "fedavg-local-heads", "fedprox-local-heads", "whole", "median"]

SHORT_NAMES: dict[Baseline, str] = {"fedavg-local-heads": "fedavg", "fedprox-local-heads": "fedprox"}
"""Other names for two baselines, which stored runs and the files of a comparison hold."""

_USUAL_SKEW: dict[Partition, float] = {"even": 0, "dirichlet": 0.5, "quantity": 1, "lacking": 1 / 3}


class Experiment(Record):
    """The design of a simulated experiment.

    `skew` is Dirichlet's alpha, or with "lacking" the share of classes that each lab lacks.
    `train_per_class` counts a lab's photos on average, validation included. `proximal` is FedProx's mu.
    `hold_out` names the folders that take no part, and only test the others' models.
    """

    labs_per_site: int = Field(1, ge=1, le=255)
    partition: Partition = "even"
    skew: float | None = Field(None, gt=0, le=1000)
    partition_seed: int = Field(0, ge=0)
    crops: tuple[str, ...] = ()
    train_per_class: int | None = Field(None, ge=1)
    test_per_class: int | None = Field(None, ge=1)
    share: float = Field(1, gt=0, le=1)
    dropouts: float = Field(0, ge=0, lt=1)
    method: Baseline = "fedleaf"
    proximal: float = Field(0.1, gt=0, le=1000)
    hold_out: tuple[str, ...] = ()

    @model_serializer(mode="wrap")
    def _without_empty_hold_out(self, serialise: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """A plan that holds no lab out has the JSON, and so the digest, that every release has given it."""
        return {key: value for key, value in serialise(self).items() if key != "hold_out" or value}

    @field_validator("hold_out", mode="before")
    @classmethod
    def _one_or_several(cls, value: object) -> object:
        """Take one name or several, in any order, each of which may be a folder's path."""
        given = value if isinstance(value, list | tuple | set) else [value]
        if not all(isinstance(name, str | PurePath) and str(name) for name in given):
            raise ValueError("give the name of a lab's folder, or a list of such names")
        return sorted({PurePath(str(name)).name or str(name) for name in given})

    @field_validator("method", mode="before")
    @classmethod
    def _under_either_name(cls, value: object) -> str:
        name = str(value).strip().casefold().replace("_", "-")
        return next((full for full, short in SHORT_NAMES.items() if short == name), name)

    @field_validator("partition", mode="before")
    @classmethod
    def _in_lower_case(cls, value: object) -> str:
        return str(value).strip().casefold()

    @field_validator("crops", mode="before")
    @classmethod
    def _listed(cls, value: object) -> object:
        return [crop.strip() for crop in value.split(",") if crop.strip()] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        problems = {
            "skew needs a partition other than even": self.skew and self.partition == "even",
            "a partition needs labs_per_site of 2 or more": self.partition != "even" and self.labs_per_site < 2,
            "with lacking, skew is a share of the classes, under 1": self.partition == "lacking" and self.strength >= 1,
        }
        for problem, found in problems.items():
            if found:
                raise ValueError(problem)
        return self

    @property
    def strength(self) -> float:
        """The skew that was given, or else the usual one for the partition."""
        return self.skew or _USUAL_SKEW[self.partition]
