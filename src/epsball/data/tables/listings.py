"""The images that a label table lists, split by split."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from epsball.data.dataset import Dataset, Label
from epsball.data.formats.folders import from_files
from epsball.data.splits import (
    UNSPLIT,
    Request,
    Splits,
    already_open,
    by_row,
    kind_of,
    names_no_class,
    split_folders,
    split_name,
)
from epsball.data.tables import headers
from epsball.data.tables.cells import Row, Table, cell, column_of
from epsball.data.tables.columns import (
    WITHHELD,
    NoImages,
    Withheld,
    image_column,
    known_column,
    labelling,
    labels_in,
    split_column,
    split_of,
)
from epsball.data.tables.file_names import FileIndex, as_number
from epsball.runtime.messages import note, some_of, warn

_LONGEST_NAME = 5000


def listed(table: Table, folder: Path, files: FileIndex, request: Request, expected: bool) -> dict[str, Dataset]:
    """In the table's order. Rows whose image is not in the folder are counted and left out.

    Unless labels are `expected` in this table, a few numbers that are also images' names are a coincidence.
    """
    image = image_column(table, files, request, expected)
    unknown_header = table.header[image] if table.header and table.keys[image] not in headers.IMAGE else None
    if table.headerless and unknown_header and files.matches(unknown_header):
        return listed(table.headerless, folder, files, request, expected)
    split = split_column(table, request)
    names, rows, absent = _matched(table, image, files)
    by_number = all(isinstance(as_number(text), int) for text in column_of(rows, image))
    if not rows or (by_number and not expected and 2 * len(set(names)) <= len(files.names)):
        raise NoImages(f"No image that {table.path} lists, such as {some_of(absent, 2)}, is in {folder}.")
    if split is None:
        parts = _splits_by_folder(names, request)
    else:
        parts = [split_of(table.keys[split], text) for text in column_of(rows, split)]
    class_folders = [_class_folder(name.rpartition("/")[0], part) for name, part in zip(names, parts, strict=True)]
    found = labelling(table, rows, (image, split), request, class_folders)
    labelled = {part for part, label in zip(parts, found.labels, strict=True) if label not in WITHHELD}
    if not labelled and kind_of(table.path.stem) == "test":
        raise Withheld(f"{table.path} withholds its labels.")

    first: dict[str, int] = {}  # each file's place among the rows
    withheld = defaultdict(list)
    for at, (name, part, label) in enumerate(zip(names, parts, found.labels, strict=True)):
        line, cells = rows[at]
        if len(matches := files.matches(cell(cells, image))) > 1:
            raise table.fault(line, f"could mean any of {some_of(matches)}. Write the file's full path.")
        if table.header is not None and len(cells) > len(table.header):
            raise table.fault(line, "has more cells than the header. Quote any cell that holds a separator.")
        if labelled and part not in labelled:
            withheld[part].append(name)
        elif label == "":
            raise table.fault(line, f"has no label for {name!r}.")
        elif found.labels[first.setdefault(name, at)] != label:
            raise table.fault(line, f"gives {name!r} a second label.")
    if absent:
        note(f"{len(absent)} rows of {table.path.name} name no image in the folder, such as {some_of(absent, 2)}.")
    if unlisted := sorted(set(files.names).difference(names)):
        note(f"{len(unlisted)} images are not in {table.path.name} and are left out, such as {some_of(unlisted, 2)}.")

    labels = [found.labels[at] for at in first.values()]
    data = from_files(folder, list(first), labels)
    data = replace(
        data,
        names=_without_top_folder(data.names),
        targets=_targets(table, [rows[at] for at in first.values()], found.column),
        label_base=0 if 0 in labels else None,
        class_names=found.class_names,
    )
    splits = by_row(data, enumerate(parts[at] for at in first.values()), request)
    return splits | {part: from_files(folder, list(dict.fromkeys(some))) for part, some in withheld.items()}


def divided(data: Dataset, lists: Sequence[Table], folder: Path, request: Request) -> Splits:
    """Data that has its labels from elsewhere, in the splits of files that only list names, as Food-101's do."""
    row_of = {path.relative_to(folder).as_posix(): row for path, row in zip(data.files, data.rows, strict=False)}
    if not row_of or set(_splits_by_folder(list(row_of), request)) != {UNSPLIT}:
        return {}
    files = FileIndex(list(row_of))
    memberships: set[tuple[int, str]] = set()
    for table in lists:
        split = split_column(table, request)
        written = [(cell(cells, int(split == 0)), _split_in_list(table, split, cells)) for _, cells in table.body()]
        found = {(row_of[name], part) for text, part in written for name in files.matches(text)}
        if not found:
            warn(f"No image that {table.path} lists is in the folder, so the list is not used.")
        memberships |= found
    unlisted = set(data.rows).difference(row for row, _ in memberships)
    return already_open(by_row(data, sorted([*memberships, *((row, UNSPLIT) for row in unlisted)]), request))


def _split_in_list(table: Table, column: int | None, cells: list[str]) -> str:
    return split_name(table.path.stem) if column is None else split_of(table.keys[column], cell(cells, column))


def _matched(table: Table, image: int, files: FileIndex) -> tuple[list[str], list[Row], list[str]]:
    """The files that are listed, their rows, and the cells that name no file."""
    names, rows, absent = [], [], []
    for line, cells in table.body():
        written = cell(cells, image)
        if len(written) >= _LONGEST_NAME or "\n" in written:
            raise table.fault(line, "ends a name with line breaks, or thousands of letters. Check its quotes.")
        if matches := files.matches(written):
            names.append(matches[0])
            rows.append((line, cells))
        else:
            absent.append(written)
    return names, rows, absent


def _splits_by_folder(names: list[str], request: Request) -> list[str]:
    """Each image's split, by the first level of folders that has splits."""
    paths = [_folders_of(name.rpartition("/")[0]) for name in names]
    for depth in range(max(map(len, paths))):
        level = [cell(path, depth) for path in paths]
        folders = set(level) - {""}
        splits = {*split_folders(folders), *folders.intersection([split_name(request.split or "")])}
        if splits:
            return [folder if folder in splits else UNSPLIT for folder in level]
        if len(folders) > 1:
            break
    return [UNSPLIT] * len(names)


@lru_cache(maxsize=2**16)
def _folders_of(parent: str) -> list[str]:
    return [split_name(folder) for folder in parent.split("/") if folder]


@lru_cache(maxsize=2**16)
def _class_folder(parent: str, split: str) -> str:
    """An image's folder, without what cannot be a class."""
    return "/".join(folder for folder in _folders_of(parent) if folder != split and not names_no_class(folder))


def _without_top_folder(names: Sequence[str]) -> Sequence[str]:
    """A folder that holds every image, such as images/, is no part of their names."""
    top = names[0].partition("/")[0] + "/"
    return [name.removeprefix(top) for name in names] if all(name.startswith(top) for name in names) else names


def _targets(table: Table, rows: list[Row], label: int | None) -> list[Label] | None:
    column = known_column(table, headers.TARGET)
    if column is None or column == label or label is None:
        return None
    targets = labels_in(rows, column)
    return None if "" in targets else targets
