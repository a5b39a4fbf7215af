"""The one reader of a lab's labels. It takes the only plausible reading and says so, or refuses with the choices."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from fedleaf_client.data.labels import class_folders, columns, decision_file, folders, lab_file, masks, rows, tables
from fedleaf_client.data.labels.columns import Roles
from fedleaf_client.data.labels.decision_file import Decision
from fedleaf_client.data.labels.decisions import Overlay
from fedleaf_client.data.labels.file_index import Filed, FileIndex, Skipped, some, split_crop
from fedleaf_client.data.labels.finder import Finder
from fedleaf_client.data.labels.lab_folder import Choices, IsClass, LabFolder
from fedleaf_client.data.labels.tables import Column, Table
from fedleaf_common.classes.names import normalise
from fedleaf_common.errors import FedleafError
from fedleaf_common.storage import sheets

_ARCHIVES = {".zip", ".tar", ".gz", ".tgz", ".7z", ".rar"}
_OLD_WORKBOOKS = {".xls", ".ods", ".numbers"}
_ANNOTATIONS = {".txt", ".xml", ".json"}


def read_layout(
    path: Path, is_class: IsClass = lambda name: False, decisions: Sequence[Decision] | None = None
) -> tuple[LabFolder, FileIndex]:
    """Find a lab's photos and their labels, after the decisions of `fedleaf review`.

    `path` is a folder or a table. `is_class` knows names that are surely classes. `decisions` replace the lab's own.
    """
    lab, filed = read_as_filed(path, is_class)
    overlay = Overlay(lab, filed)
    if decisions is None:
        decisions = decision_file.read(overlay.place.file).rows
    file_index = overlay.applied(decisions)
    named = {entry.path for entry in file_index.skipped}
    unlabelled = [photo for photo in file_index.unlabelled if photo not in named]
    file_index.leave_out("Photos that no row or class folder labels", _shown(unlabelled, lab))
    _note_unused_files(file_index, lab)
    return lab, file_index


def read_as_filed(path: Path, is_class: IsClass = lambda name: False) -> tuple[LabFolder, FileIndex]:
    """Find a lab's photos and the labels that its folders or tables give them."""
    if path.name.casefold() == decision_file.NAME:
        raise FedleafError(f"{path} holds only the decisions of `fedleaf review`. Give the lab's folder.")
    if path.is_dir():
        return _read(path, None, is_class)
    if not (path.is_file() and path.suffix.casefold() in {*sheets.SUFFIXES, ".txt"}):
        problem = "is not a folder, a CSV file or an .xlsx workbook" if path.exists() else "does not exist"
        remedy = "Unpack it first" if path.suffix.casefold() in _ARCHIVES else "Give one of those"
        raise FedleafError(f"{path} {problem}. {remedy}.")
    lab, file_index = _read(path.parent, path, is_class)
    if not file_index.photos and not file_index.skipped and not lab.top.count:
        path = folders.absolute(path)
        lab, file_index = _read(path.parent.parent, path, is_class)  # As with labels/ beside images/.
    if not file_index.photos and not file_index.skipped:
        raise FedleafError(
            f"No column of {path} names a photo that exists. Put it in the folder that holds the photos."
        )
    return lab, file_index


def advice(lab: LabFolder) -> str:
    """What to do about a folder that gave too few classes."""
    return (
        f"Give each class its own folder, as in {lab.top.path / 'rust' / 'photo.jpg'}, or add a table with a column of "
        "the photos' file names and one titled label."
    )


def _read(root: Path, given: Path | None, is_class: IsClass) -> tuple[LabFolder, FileIndex]:
    top = folders.scan(root)
    lab = LabFolder(top, *lab_file.find_lab_file(top, given), is_class)
    unused = FileIndex()
    unused.leave_out("Photos in folders that lab.toml skips", _shown(top.remove_folders(lab.lab_file.labels.skip), lab))
    found_masks = masks.masks_among(top.all_photos())
    top.remove_photos(found_masks)
    unused.leave_out("Masks", _shown(sorted(found_masks), lab))
    finder = Finder(root, top.all_photos())
    found = tables.find_tables(lab, given, finder, unused)
    if given and not found:
        return lab, unused
    columns.require_chosen(found, lab)
    file_index = _choose({table: columns.roles_of(table, lab) for table in found}, lab, finder, given)
    file_index.notes += unused.notes
    placed = {entry.path for entry in file_index.photos}
    file_index.unlabelled = {p: _as_unlabelled(p, file_index, lab) for p in top.all_photos() if p not in placed}
    return lab, file_index


def _choose(roles: dict[Table, Roles], lab: LabFolder, finder: Finder, given: Path | None) -> FileIndex:
    """Take the classes from the folders only if lab.toml says so, or if no table gives others."""
    labels = lab.lab_file.labels
    labelling = {table: own for table, own in roles.items() if own.classes and (given or not labels.class_level)}
    if given and not labelling:
        raise FedleafError(f'{given} has no column of classes. Give that column the title "label".')
    if not labelling:
        return _with_details(class_folders.from_folders(lab), roles, lab)
    by_folder = None if given or labels.table or labels.class_column else _classes_in_folders(lab)
    filed = {photo.path: photo.spelling for photo in by_folder.photos} if by_folder else {}
    if by_folder and all(any(_repeats(t, column, filed) for column in own.classes) for t, own in labelling.items()):
        folders_name_crops = any(crop for crop, _ in by_folder.classes.values())
        if folders_name_crops or not any(own.crop and len(set(own.crop.cells)) > 1 for own in labelling.values()):
            return _with_details(by_folder, roles, lab)
        filed = {}  # They agree, and only the table tells the crops apart.
    elif by_folder and _only_folders_are_known(filed, labelling, lab):
        return _with_details(by_folder, roles, lab)
    _require_one_reading(labelling, filed, lab)
    file_index = FileIndex()
    for table, own in labelling.items():
        rows.add_rows(file_index, table, own, lab, finder)
        file_index.reading.append(f"Classes come from {own.classes[0].title} of {table.name}. {_uses(table, own, lab)}")
    classes = Counter(path for path, _ in {(photo.path, normalise(photo.spelling)) for photo in file_index.photos})
    file_index.skipped += [
        Skipped(path, "two tables give it different classes") for path in sorted(classes) if classes[path] > 1
    ]
    file_index.photos = [photo for photo in dict.fromkeys(file_index.photos) if classes[photo.path] == 1]
    file_index.given = {photo.side for photo in file_index.photos}
    return _with_details(file_index, {table: own for table, own in roles.items() if table not in labelling}, lab)


def _only_folders_are_known(filed: dict[Path, str], labelling: dict[Table, Roles], lab: LabFolder) -> bool:
    """As in a run that began with the folders' classes."""
    cells = {cell for own in labelling.values() for column in own.classes for cell in column.cells}
    return all(map(lab.is_class, set(filed.values()))) and not any(map(lab.is_class, cells))


def _require_one_reading(labelling: dict[Table, Roles], filed: dict[Path, str], lab: LabFolder) -> None:
    """Refuse rival tables, rival columns, and a table against folders that could be classes (`filed`).

    Folders are no rival where a column that is titled as the class labels photos in all of them, by other names.
    """
    choices: Choices = {}
    by_folder: Choices = (
        {f"The folders give the classes ({some(filed.values())})": {"class_column": "none"}} if filed else {}
    )
    places = {place for table in labelling if (place := _own_place(table, lab))}
    if len(labelling) > max(1, len(places)) and not lab.lab_file.labels.table:
        for table, own in labelling.items():
            choices[f"{table.name} gives the classes ({some(own.classes[0].cells)})"] = {"table": table.name}
        said = {(t.found[row][0], c) for t, own in labelling.items() for row, c in enumerate(own.classes[0].cells)}
        if 2 * len(said) < 3 * len({photo for photo, _ in said}):  # They agree on most photos.
            choices["All of them do"] = {"table": [table.name for table in labelling]}
        raise lab.refusal(f"{lab.top.path} is ambiguous: several tables label its photos.", choices | by_folder)
    names = set(filed.values())
    covers_all = names <= {filed.get(photos[0]) for table in labelling for photos in table.found}
    for table, own in labelling.items():
        shares_names = not set(map(_bare, names)).isdisjoint(map(_bare, set(own.classes[0].cells)))
        if len(own.classes) > 1 or (filed and (shares_names or not own.titled or not covers_all)):
            for column in own.classes:
                reading = f"In {table.name}, {column.title} gives the classes ({some(column.cells)})"
                choices[reading] = {"class_column": column.key}
            problem = _difference(table, own.classes[0], filed, lab) or f"{table.name} can be read in several ways"
            raise lab.refusal(f"{lab.top.path} is ambiguous: {problem}.", choices | by_folder)


def _classes_in_folders(lab: LabFolder) -> FileIndex | None:
    try:
        file_index = class_folders.from_folders(lab)
    except FedleafError:  # Folders that give no clear classes are no rival to a table that does.
        return None
    return file_index if len({photo.spelling for photo in file_index.photos}) > 1 else None


def _own_place(table: Table, lab: LabFolder) -> str | Path | None:
    """What sets a table apart from the others: a folder that holds all its photos, or its side, as for train.csv."""
    folder = table.path.parent
    is_local = folder != lab.top.path and all(folder in photos[0].parents for photos in table.found)
    return folder if is_local else rows.own_side(table, lab)


def _repeats(table: Table, column: Column, filed: dict[Path, str]) -> bool:
    """Whether a column only says, by name or by number, which class folder each photo lies in."""
    labelled = [row for row, cell in enumerate(column.cells) if cell]
    if any(table.found[row][0] not in filed for row in labelled):
        return False
    in_folders = [filed[table.found[row][0]] for row in labelled]
    cells = [column.cells[row] for row in labelled]
    if "".join(cells).isdecimal() and not "".join(in_folders).isdecimal():
        return columns.one_to_one(in_folders, cells)
    namesakes = {table.photo.cells[row]: table.found[row] for row in labelled}
    classes = {name: {_bare(filed.get(photo, "")) for photo in photos} for name, photos in namesakes.items()}
    return all(_bare(column.cells[row]) in classes[table.photo.cells[row]] for row in labelled)


def _difference(table: Table, column: Column, filed: dict[Path, str], lab: LabFolder) -> str | None:
    for (photo, *_), cell in zip(table.found, column.cells, strict=True):
        if cell and photo in filed and _bare(cell) != _bare(filed[photo]):
            return f"{folders.shown(photo, lab.top.path)} lies in {filed[photo]}, but {table.name} calls it {cell}"
    return None


def _with_details(file_index: FileIndex, roles: dict[Table, Roles], lab: LabFolder) -> FileIndex:
    """Add the plots from tables that give no classes, and their sides unless the photos already have some."""
    plots = {}
    sides = {}
    for table, own in roles.items():
        for row, side in enumerate(rows.sides_of(table, own, lab)):
            photo, *namesakes = table.found[row][:2]
            if own.plot and not namesakes:
                plots[photo] = own.plot.cells[row]
            if side and not namesakes and file_index.given <= {"train"}:
                sides[photo] = side
        uses = _uses(table, own._replace(classes=[], crop=None), lab)
        file_index.reading.append(f"{table.name} gives no classes of its own. {uses}")
        unclear = [line for line, photos in zip(table.lines, table.found, strict=True) if len(photos) > 1]
        lines = sorted([*unclear, *(line for line, _ in table.missing)])
        file_index.leave_out(f"Rows of {table.name} that name no single photo", [f"line {line}" for line in lines])
    file_index.photos = [
        p._replace(plot=plots.get(p.path, p.plot), side=sides.get(p.path, p.side)) for p in file_index.photos
    ]
    file_index.given |= {photo.side for photo in file_index.photos}
    for photo in plots.keys() - {entry.path for entry in file_index.photos}:
        file_index.unlabelled[photo] = _as_unlabelled(photo, file_index, lab)._replace(plot=plots[photo])
    return file_index


def _as_unlabelled(photo: Path, file_index: FileIndex, lab: LabFolder) -> Filed:
    """A photo without a class, on the side that a table or else its folder gives it."""
    return file_index.unlabelled.get(photo) or Filed(photo, "", lab.side_at(photo.parent) or "train")


def _uses(table: Table, roles: Roles, lab: LabFolder) -> str:
    """What each of a table's columns is taken for."""
    named = {"sides": roles.split, "crops": roles.crop, "plots": roles.plot}
    parts = [f"Photos: {table.photo.key} (as {folders.shown(table.found[0][0], lab.top.path)})"]
    parts += [f"{role}: {column.key}" for role, column in named.items() if column]
    used = [column.key for column in (*named.values(), *roles.classes) if column]
    used += [title for key in used if isinstance(key, list) for title in key]
    if idle := some(str(column.key) for column in table.others if column.key not in used):
        parts.append(f"not used: {idle}")
    return "; ".join(parts) + "."


def _note_unused_files(file_index: FileIndex, lab: LabFolder) -> None:
    files = lab.top.all_files()
    stems = {photo.stem for photo in lab.top.all_photos()}
    kinds = {
        "Archives, until you unpack them,": [path for path in files if path.suffix.casefold() in _ARCHIVES],
        "Workbooks, until you save them as .xlsx or CSV,": [p for p in files if p.suffix.casefold() in _OLD_WORKBOOKS],
        "Files of boxes or outlines from a detection export (YOLO, VOC, COCO), which label parts of a photo,": [
            path
            for path in files
            if path.suffix.casefold() in _ANNOTATIONS and (path.stem in stems or _is_annotation_list(path))
        ],
    }
    for what, paths in kinds.items():
        file_index.leave_out(what, _shown(paths, lab))


def _is_annotation_list(path: Path) -> bool:
    return any(word in path.name.casefold() for word in ("annotation", "coco", "instances"))


def _shown(paths: Sequence[Path], lab: LabFolder) -> list[str]:
    return [folders.shown(path, lab.top.path) for path in paths]


def _bare(spelling: str) -> str:
    return normalise(split_crop(spelling)[1])
