"""From a lab's folder names and its lab.toml to the names that labs have in common."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from pydantic import Field

from fedleaf_client.photos.filing import split_crop
from fedleaf_common.errors import FedleafError
from fedleaf_common.files import Record
from fedleaf_common.names import normalise
from fedleaf_common.recipe import locate_recipe
from fedleaf_common.user_files import read_toml

UNSPECIFIED = "unspecified"


class LabFile(Record):
    """`aliases` maps a class as this lab spells it to the name agreed with other labs."""

    crop: str | None = Field(None, pattern=r"[^\s_\-]")
    recipe: str | None = None
    aliases: dict[str, str] = {}


def read_lab_file(folders: Sequence[Path], crop: str | None = None) -> LabFile:
    """The first that one of these folders holds. `crop` serves if the file gives none."""
    saved = _saved_lab_file(folders)
    if crop is not None and not normalise(crop):
        raise FedleafError("--crop is empty. Give the crop's name, or leave the option out.")
    return saved.model_copy(update={"crop": saved.crop or crop})


def _saved_lab_file(folders: Sequence[Path]) -> LabFile:
    for path in (path for folder in folders for path in sorted(folder.glob("[lL][aA][bB].*"))):
        if path.name.casefold() == "lab.toml":
            saved = read_toml(LabFile, path)
            return saved.model_copy(update={"recipe": saved.recipe and locate_recipe(saved.recipe, path.parent)})
        if path.name.casefold() == "lab.toml.txt":
            raise FedleafError(f"{path} was saved with an extra ending. Rename it to lab.toml.")
    return LabFile()


def agreed_names(
    parts: Mapping[str, tuple[str | None, str]], lab_file: LabFile, root: Path
) -> dict[str, tuple[str, str]]:
    """The crop and the class that each spelling stands for, from the `parts` that it has by itself.

    The crop in lab.toml wins over one in the folder names, unless those tell several crops apart.
    """
    crops = {normalise(crop): crop for crop, _ in parts.values() if crop}
    only_crop = next(iter(crops.values())) if len(crops) == 1 else None
    aliases = _checked_aliases(lab_file.aliases, parts, root)
    agreed = {}
    for folder, (crop, name) in parts.items():
        alias_crop, name = split_crop(aliases.get(normalise(folder)) or aliases.get(normalise(name)) or name)
        own_crop = crop if len(crops) > 1 else None
        agreed[folder] = (alias_crop or own_crop or lab_file.crop or only_crop or UNSPECIFIED, name)
    return agreed


def _checked_aliases(
    aliases: Mapping[str, str], parts: Mapping[str, tuple[str | None, str]], root: Path
) -> dict[str, str]:
    known = {normalise(spelling) for folder, (_, name) in parts.items() for spelling in (folder, name)}
    for written, agreed in aliases.items():
        if not normalise(agreed):
            raise FedleafError(f"The lab.toml in {root} has an empty alias for {written}. Fill it in, or remove it.")
        if normalise(written) not in known:
            raise FedleafError(
                f"The lab.toml in {root} has an alias for {written}, which is none of its classes. "
                f"Put one of these on the left of the = sign: {', '.join(parts)}."
            )
    return {normalise(written): agreed for written, agreed in aliases.items()}
