"""From a lab's folder names and its lab.toml to the names that labs have in common."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, field_validator

from fedleaf_client.data.labels.file_index import some, split_crop, toml
from fedleaf_client.data.labels.folders import Folder
from fedleaf_common.classes.names import normalise
from fedleaf_common.config.recipe import locate_recipe
from fedleaf_common.config.user_files import read_toml
from fedleaf_common.errors import FedleafError
from fedleaf_common.storage.files import Record

UNSPECIFIED = "unspecified"


ColumnName = str | Annotated[int, Field(ge=1)]


class Labels(Record):
    """A lab's answers where its labels can be read in several ways. A column is a title, a number or "none"."""

    table: tuple[str, ...] | None = None
    photo_column: ColumnName | None = None
    class_column: ColumnName | tuple[str, ...] | None = None
    split_column: ColumnName | None = None
    plot_column: ColumnName | None = None
    crop_column: ColumnName | None = None
    class_level: int | None = Field(None, ge=-1)
    crop_level: int | None = Field(None, ge=1)
    sides: dict[str, Literal["train", "val", "validation", "test"]] = {}
    skip: tuple[str, ...] = ()

    @field_validator("table", "skip", mode="before")
    @classmethod
    def _one_or_several(cls, value: object) -> object:
        return value if not isinstance(value, str) else () if value.casefold() == "none" else (value,)


class LabFile(Record):
    """The content of lab.toml. `aliases` maps a class as this lab spells it to the name agreed with other labs."""

    crop: str | None = Field(None, pattern=r"[^\s_\-]")
    recipe: str | None = None
    aliases: dict[str, str] = {}
    labels: Labels = Labels()


def find_lab_file(top: Folder, table: Path | None) -> tuple[LabFile, Path]:
    """The lab.toml beside the given table, at the top or in a wrapper folder, and where it lies or would lie."""
    places = [folder for folder in top.inner if table and folder.path == table.parent]
    wrapper: Folder | None = top
    while wrapper:
        places.append(wrapper)
        wrapper = wrapper.only_inner
    for path in (path for folder in places for path in folder.files):
        if path.name.casefold() == "lab.toml":
            saved = read_toml(LabFile, path)
            return saved.model_copy(update={"recipe": saved.recipe and locate_recipe(saved.recipe, path.parent)}), path
        if path.name.casefold() == "lab.toml.txt":
            raise FedleafError(f"{path} was saved with an extra ending. Rename it to lab.toml.")
    return LabFile(), top.path / "lab.toml"


def agreed_names(
    parts: Mapping[str, tuple[str | None, str]], lab_file: LabFile, path: Path, is_class: Callable[[str], bool]
) -> dict[str, tuple[str, str]]:
    """The crop and the class that each spelling stands for, from the `parts` that it has by itself.

    The crop in lab.toml wins over one in the folder names, unless those tell several crops apart.
    """
    crops = {normalise(crop): crop for crop, _ in parts.values() if crop}
    only_crop = next(iter(crops.values())) if len(crops) == 1 else None
    aliases = _checked_aliases(lab_file.aliases, parts, path)
    agreed = {}
    cropless = []
    for folder, (crop, name) in parts.items():
        alias_crop, name = split_crop(aliases.get(normalise(folder)) or aliases.get(normalise(name)) or name)
        own_crop = crop if len(crops) > 1 else None
        agreed[folder] = (alias_crop or own_crop or lab_file.crop or only_crop or UNSPECIFIED, name)
        if crops and not (crop or alias_crop or lab_file.crop or is_class(folder)):
            cropless.append(folder)
    if cropless and only_crop:
        lines = [f"  {toml(folder)} = {toml('___'.join(_guessed_crop(folder)))}" for folder in cropless]
        raise FedleafError(
            f"{path.parent} is ambiguous: some classes name the crop {only_crop}, and {some(cropless)} do not.\n"
            f"Put the lines for the right reading at the top of {path}.\n\n"
            f"All are of that crop:\n  crop = {toml(only_crop)}\n\n"
            "They are of other crops (check each Crop___class):\n  [aliases]\n" + "\n".join(lines)
        )
    return agreed


def _guessed_crop(folder: str) -> tuple[str, str]:
    crop, *rest = re.split(r"[_\s\-]+", folder.strip("_ -"), maxsplit=1)
    return (crop, rest[0]) if rest else ("other", folder)


def _checked_aliases(
    aliases: Mapping[str, str], parts: Mapping[str, tuple[str | None, str]], path: Path
) -> dict[str, str]:
    known = {normalise(spelling) for folder, (_, name) in parts.items() for spelling in (folder, name)}
    for written, agreed in aliases.items():
        if not normalise(agreed):
            raise FedleafError(f"{path} has an empty alias for {written}. Fill it in, or remove it.")
        if normalise(written) not in known:
            raise FedleafError(
                f"{path} has an alias for {written}, which is none of its classes. "
                f"Put one of these on the left of the = sign: {', '.join(parts)}."
            )
    return {normalise(written): agreed for written, agreed in aliases.items()}
