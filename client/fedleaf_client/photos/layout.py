"""The one reader of a lab's folder: whether its folders or a CSV give the classes, and what to ask if both do."""

from collections.abc import Sequence
from pathlib import Path

from fedleaf_client.photos import class_folders, folders, tables
from fedleaf_client.photos.class_folders import IsClass, is_healthy
from fedleaf_client.photos.columns import Table, one_to_one, read_table
from fedleaf_client.photos.filing import Filing, side_named, split_crop
from fedleaf_client.photos.finder import Finder
from fedleaf_common import sheets
from fedleaf_common.errors import FedleafError
from fedleaf_common.names import normalise, words

_ARCHIVES = {".zip", ".tar", ".gz", ".tgz", ".7z", ".rar"}
_WORKBOOKS = {".xlsx", ".xls", ".ods"}


def read_layout(path: Path, is_class: IsClass = lambda name: False) -> Filing:
    """`path` is a folder or a CSV. `is_class` knows names that are surely classes, and so no wrapper folders."""
    if path.is_file() and path.suffix.casefold() in sheets.SUFFIXES:
        filing, chain = _from_named_table(path), [path.parent]
    elif path.is_dir():
        chain = class_folders.unwrapped(path, is_class)
        filing = _from_chain(chain, is_class)
    else:
        problem = "is not a folder or a CSV file" if path.exists() else "does not exist"
        remedy = "Unpack it first" if path.suffix.casefold() in _ARCHIVES else "Give a folder of class folders"
        raise FedleafError(f"{path} {problem}. {remedy}.")
    filing.folders = chain
    return filing


def advice(filing: Filing) -> str:
    """What to do about a folder that gave too few classes."""
    files = [path for folder in filing.folders for path in folders.files_in(folder)]
    for suffixes, text in (
        (_ARCHIVES, "Unpack {} first."),
        (sheets.SUFFIXES, "If {} has the classes, it needs a column of the photos' file names and one titled label."),
        (_WORKBOOKS, "If {} has the classes, save it as CSV."),
    ):
        if found := [folders.printable(path.name) for path in files if path.suffix.casefold() in suffixes]:
            return text.format(" or ".join(found[:3]))
    return f"Give each class its own folder, as in {filing.folders[0] / 'rust' / 'photo.jpg'}."


def _from_named_table(path: Path) -> Filing:
    finder = Finder(path.parent)
    table = read_table(path, finder)
    if table is None:
        raise FedleafError(
            f"No column of {path} names a photo that exists. Put it in the folder that holds the photos."
        )
    label = table.only_other if table.label is None else table.label
    if label is None:
        raise FedleafError(f'{path} has no column of classes. Give that column the title "label".')
    return tables.from_tables([(table, label)], finder)


def _from_chain(chain: Sequence[Path], is_class: IsClass) -> Filing:
    finder = Finder(chain[0])
    found = [table for path in _table_files(chain) if (table := read_table(path, finder))]
    titled = [(table, label) for table in found if (label := table.label) is not None]
    try:
        by_folder = class_folders.from_folders(chain[-1], is_class)
    except FedleafError:
        if not titled:
            raise
        by_folder = Filing()
    if len({photo.spelling for photo in by_folder.photos}) < 2:
        titled = titled or [(table, label) for table in found if (label := table.only_other) is not None]
        if titled:
            return _with_unlisted(tables.from_tables(titled, finder), finder)
    elif titled and not all(_folders_stand(by_folder, labelled, finder) for labelled in titled):
        return _with_unlisted(tables.from_tables(titled, finder), finder)
    plots = tables.plots_in(found, finder)
    by_folder.photos = [photo._replace(plot=plots.get(photo.path)) for photo in by_folder.photos]
    by_folder.notes += [
        f'{table.path.name} lists photos but has no column titled "label", so the folders give the classes.'
        for table in found
        if table.label is None and table.plot is None
    ]
    return by_folder


def _table_files(chain: Sequence[Path]) -> list[Path]:
    """Tables lie at the top, in a side's folder, in a folder without photos, or in the only one that has any."""
    inner = {sub: folders.has_photos(sub) for folder in chain for sub in folders.subfolders(folder)}
    lone = sum(has for sub, has in inner.items() if sub not in chain) == 1
    places = dict.fromkeys([*chain, *(sub for sub, has in inner.items() if lone or side_named(sub.name) or not has)])
    paths = (path for place in places for path in folders.files_in(place) if path.suffix.casefold() in sheets.SUFFIXES)
    return [path for path in paths if "submission" not in path.stem.casefold() and path.is_file()]


def _folders_stand(by_folder: Filing, labelled: tuple[Table, int], finder: Finder) -> bool:
    """True if a table only repeats the class folders, and False if the folders are no classes at all."""
    filed = {photo.path: photo.spelling for photo in by_folder.photos}
    rows = [row for row in tables.from_tables([labelled], finder).photos if row.path in filed]
    in_folders, in_table = [filed[row.path] for row in rows], [row.spelling for row in rows]
    differing = [row for row in rows if _bare(row.spelling) != _bare(filed[row.path])]
    named_alike = {*map(_bare, in_folders)} & {*map(_bare, in_table)} or any(map(is_healthy, in_folders))
    if not differing or (one_to_one(in_folders, in_table) and all(name.isdecimal() for name in in_table)):
        return True
    vague = {"condition", "category"} & {*words(labelled[0].header[labelled[1]] if labelled[0].header else "")}
    if not (named_alike or vague) and {*in_folders} == {*filed.values()}:
        return False
    path, row = labelled[0].path, differing[0]
    raise FedleafError(
        f"{finder.folder} is ambiguous: {folders.shown(row.path, finder.folder)} lies in {filed[row.path]}, but "
        f"{path.name} calls it {row.spelling}. Give {path} in place of the folder to use its classes, or move it away."
    )


def _with_unlisted(filing: Filing, finder: Finder) -> Filing:
    listed = {entry.path for entry in filing.photos} | {entry.path for entry in filing.skipped}
    spare = [path for path in finder.photos if path not in listed]
    if len(spare) > len(finder.photos) - len(listed):
        resolved = {path.resolve() for path in listed}
        spare = [path for path in spare if path.resolve() not in resolved]
    if spare:
        example = folders.shown(spare[0], finder.folder)
        filing.notes.append(f"Photos that no row lists, such as {example}, are not used ({len(spare)}).")
    return filing


def _bare(spelling: str) -> str:
    return normalise(split_crop(spelling)[1])
