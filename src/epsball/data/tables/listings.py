"""The images that a label table lists, split by split."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from epsball.data.dataset import Dataset, Label
from epsball.data.formats.folders import from_files
from epsball.data.request import Request
from epsball.data.splits import UNSPLIT, kind_of, names_no_class, split_folders, split_name
from epsball.data.tables import headers
from epsball.data.tables.cells import Row, Table, cell
from epsball.data.tables.columns import (
    NoImages,
    NoLabels,
    as_label,
    image_column,
    known_column,
    labelling,
    split_column,
    split_of,
)
from epsball.data.tables.file_names import FileIndex, as_number
from epsball.runtime.messages import EpsballError, note, require, some_of

_WITHHELD = {"", -1}
_LONGEST_NAME = 5000


def listed(table: Table, folder: Path, files: FileIndex, request: Request, expected: bool) -> dict[str, Dataset]:
    """In the table's order. Rows whose image is not in the folder are counted and left out.

    Unless labels are `expected` in this table, a few numbers that are also images' names are a coincidence.
    """
    image = image_column(table, files, request, expected)
    if (
        table.header
        and table.headerless
        and table.keys[image] not in headers.IMAGE
        and files.matches(table.header[image])
    ):
        return listed(table.headerless, folder, files, request, expected)
    split = split_column(table, request)
    names, rows, absent = _matched(table, image, files)
    by_number = all(isinstance(as_number(cell(cells, image)), int) for _, cells in rows)
    if not rows or (by_number and not expected and 2 * len(set(names)) <= len(files.names)):
        raise NoImages(f"No image that {table.path} lists, such as {some_of(absent, 2)}, is in {folder}.")
    if split is None:
        parts = _by_folder(names, request)
    else:
        parts = [split_of(table.keys[split], cell(cells, split)) for _, cells in rows]
    found = labelling(table, rows, (image, split), request, _class_folders(names, parts))
    for row in rows:
        _check(table, row, image, files)
    labelled = {part for part, label in zip(parts, found.labels, strict=True) if label not in _WITHHELD}
    if not labelled and kind_of(table.path.stem) == "test":
        raise NoLabels(f"{table.path} withholds its labels.")

    first: dict[str, int] = {}
    withheld = defaultdict(list)
    for at, (name, part, label) in enumerate(zip(names, parts, found.labels, strict=True)):
        if labelled and part not in labelled:
            withheld[part].append(name)
            continue
        if label == "":
            raise EpsballError(f"{table.place(rows[at][0])} has no label for {name!r}.")
        if found.labels[first.setdefault(name, at)] != label:
            raise EpsballError(f"{table.place(rows[at][0])} gives {name!r} a second label.")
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
    splits = by_part(data, [parts[at] for at in first.values()], request)
    return splits | {part: from_files(folder, list(dict.fromkeys(some))) for part, some in withheld.items()}


def by_part(data: Dataset, parts: Sequence[str], request: Request) -> dict[str, Dataset]:
    rows = defaultdict(list)
    for row, part in enumerate(parts):
        rows[part].append(row)
    if len(rows) == 1:
        return {parts[0]: data}
    if request.split is None:
        require(
            any(map(kind_of, rows)),
            f"The data has the splits {some_of(sorted(rows), 12)}. Choose one with --split.",
        )
    return {part: replace(data, rows=some) for part, some in rows.items()}


def _matched(table: Table, image: int, files: FileIndex) -> tuple[list[str], list[Row], list[str]]:
    """The files that are listed, their rows, and the cells that name no file."""
    names, rows, absent = [], [], []
    for line, cells in table.body():
        written = cell(cells, image)
        if len(written) >= _LONGEST_NAME or "\n" in written:
            raise EpsballError(
                f"{table.place(line)} ends a name with line breaks, or thousands of letters. Check its quotes."
            )
        if matches := files.matches(written):
            names.append(matches[0])
            rows.append((line, cells))
        else:
            absent.append(written)
    return names, rows, absent


def _check(table: Table, row: Row, image: int, files: FileIndex) -> None:
    """For faults that matter only in a table that has labels."""
    line, cells = row
    if len(matches := files.matches(cell(cells, image))) > 1:
        raise EpsballError(f"{table.place(line)} could mean any of {some_of(matches)}. Write the file's full path.")
    if table.header is not None and len(cells) > len(table.header):
        raise EpsballError(
            f"{table.place(line)} has more cells than the header. Quote any cell that holds a separator."
        )


def _by_folder(names: list[str], request: Request) -> list[str]:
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


def _class_folders(names: list[str], parts: list[str]) -> list[str]:
    """Each image's folder, without what cannot be a class."""
    keys = [(name.rpartition("/")[0], part) for name, part in zip(names, parts, strict=True)]
    kept = {
        (parent, part): "/".join(one for one in _folders_of(parent) if one != part and not names_no_class(one))
        for parent, part in set(keys)
    }
    return [kept[key] for key in keys]


def _without_top_folder(names: Sequence[str]) -> Sequence[str]:
    """A folder that holds every image, such as images/, is no part of their names."""
    top = names[0].partition("/")[0] + "/"
    return [name.removeprefix(top) for name in names] if all(name.startswith(top) for name in names) else names


def _targets(table: Table, rows: list[Row], label: int | None) -> list[Label] | None:
    column = known_column(table, headers.TARGET)
    if column is None or column == label or label is None:
        return None
    targets = [as_label(cell(cells, column)) for _, cells in rows]
    return None if "" in targets else targets
