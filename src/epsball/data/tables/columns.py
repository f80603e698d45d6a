"""Which of a table's columns name the images, their labels and their split."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from epsball.data.class_lists import WORDNET_ID
from epsball.data.dataset import Label
from epsball.data.formats.folders import is_file_name
from epsball.data.splits import KINDS, UNSPLIT, Request, kind_of, split_name
from epsball.data.tables import headers
from epsball.data.tables.cells import Row, Table, cell, column_of
from epsball.data.tables.file_names import FileIndex, as_number
from epsball.runtime.messages import EpsballError, note, option, require

WITHHELD = (None, -1, "")
"""What stands in for a label that a test split does not give."""

_FLAG_VALUES = {"0": False, "1": True, "false": False, "true": True}
_BOXES = re.compile(rf"({WORDNET_ID.pattern})( [\d.]+){{4}}( \1( [\d.]+){{4}})*")
_BOX_COLUMNS = 4
_MOST_WORDS = 4
_WIDEST_SEARCHED = 50


class NoImages(EpsballError):
    """A table names none of the images."""


class NoLabels(EpsballError):
    """A table names images, and has no labels for them."""


class Withheld(NoLabels):
    """A test split's table has gaps or stand-ins for its labels, which is no fault."""


@dataclass(frozen=True)
class Labelling:
    """A label for each row, which is "" where there is none."""

    labels: list[Label]
    column: int | None
    """None if there is a column for each class."""
    class_names: list[str] | None = None


def named_column(table: Table, name: str, keyword: str) -> int:
    """The one that the option `keyword` gives by its header or its number."""
    if table.header and name in table.header:
        return table.header.index(name)
    if headers.plain(name) in filter(None, table.keys):
        return table.keys.index(headers.plain(name))
    fits = name.isdecimal() and len(name) < 9 and 1 <= int(name) <= len(table.keys)
    require(fits, f"{table.path} has no column {name!r} for {option(keyword)}. {table.describe()}.")
    return int(name) - 1


def known_column(table: Table, known: Sequence[str]) -> int | None:
    return next((table.keys.index(key) for key in known if key in table.keys), None)


def image_column(table: Table, files: FileIndex, request: Request, expected: bool) -> int:
    """The one whose cells name the most files. Where labels are `expected`, a first column of numbers may."""
    if request.image_column:
        return named_column(table, request.image_column, "image_column")
    asked_for = [headers.plain(request.label_column)] if request.label_column else []
    label = known_column(table, [*asked_for, *headers.LABEL])
    columns = [column for column in range(len(table.keys)) if column != label][:_WIDEST_SEARCHED]
    found = {column: _named_files(table, column, table.head, files, expected) for column in columns}
    if not any(found.values()) and len(table.keys) <= _WIDEST_SEARCHED:  # the folder may hold a few of the images
        likely = [column for column in columns if column < 2 or headers.IMAGE_LIKE.search(table.keys[column])]
        rows = list(table.body())
        found = {column: _named_files(table, column, rows, files, expected) for column in likely}
    most = max(map(len, found.values()), default=0)
    if not most:
        raise NoImages(f"No image that {table.path} lists is in the folder. {table.describe()}.")

    def merit(column: int) -> tuple[bool, int, bool, int]:
        """A row's number matches a file that is numbered, but the file's name says more."""
        key = table.keys[column]
        bare = all(isinstance(as_number(written), int) for written in found[column].values())
        rank = len(headers.IMAGE) - headers.IMAGE.index(key) if key in headers.IMAGE else 0
        return not bare, rank, rank > 0 or bool(re.search("image|img|photo", key)), len(found[column])

    best, *rest = sorted((column for column in found if 2 * len(found[column]) > most), key=merit, reverse=True)
    tied = [column for column in rest if merit(column) == merit(best) and list(found[column]) != list(found[best])]
    require(
        not tied or table.header is None,
        f"Several columns of {table.path} name images. {table.describe()}. Choose one with {option('image_column')}.",
    )
    return best


def _named_files(table: Table, column: int, rows: Sequence[Row], files: FileIndex, expected: bool) -> dict[str, str]:
    """The files that a column names, each with the cell that does."""
    key = table.keys[column]
    written = column_of(rows, column)
    could_be_ids = headers.IMAGE_LIKE.search(key) or (column == 0 and (expected or table.header is None))
    # Numbers that mostly repeat, as under ShapeId, are no images' ids.
    numbers_count = could_be_ids and (key in headers.IMAGE or 2 * len(set(written)) > len(written))
    plausible = (text for text in written if numbers_count or not isinstance(as_number(text), int))
    return {matches[0]: text for text in plausible if text and (matches := files.matches(text))}


def split_column(table: Table, request: Request) -> int | None:
    if request.split_column:
        return named_column(table, request.split_column, "split_column")
    for column, key in enumerate(table.keys):
        values = set(map(split_name, column_of(table.head, column))) - {""}
        is_flag = key in headers.FLAGS and values <= set(_FLAG_VALUES)
        by_header = key == "split" or (key in headers.SPLIT and any(map(kind_of, values)))
        # With only two columns, "train" is the vehicle.
        by_cells = bool(values) and values <= set(KINDS) and len(table.keys) > 2 and key not in headers.LABEL
        if is_flag or by_header or by_cells:
            return column
    return None


def split_of(key: str, written: str) -> str:
    """The split that a cell of the split column puts its row in."""
    text = split_name(written)
    if key in headers.FLAGS and text in _FLAG_VALUES:
        return headers.FLAGS[key][_FLAG_VALUES[text]]
    return str(as_number(text)) or UNSPLIT


def labelling(
    table: Table, rows: Sequence[Row], taken: Sequence[int | None], request: Request, folders: Sequence[str] = ()
) -> Labelling:
    """The labels of these rows. `folders` are those that their images lie in, which may be classes too."""
    free = [column for column in range(len(table.keys)) if column not in taken]
    if request.label_column:
        named = named_column(table, request.label_column, "label_column")
        return Labelling(labels_in(rows, named), named)
    free_keys = {table.keys[column] for column in free} - ({"y"} if "x" in table.keys else set())
    if (column := known_column(table, [key for key in headers.LABEL if key in free_keys])) is not None:
        require(
            table.keys.count(table.keys[column]) == 1, f"{table.path} has two columns called {table.title(column)}."
        )
    elif (one_hot := _one_hot(table, rows, free)) is not None:
        return one_hot
    else:
        column = _guess(table, {column: labels_in(rows, column) for column in free}, folders)
        note(
            f"Column {table.title(column)} of {table.path.name} is taken for the labels. "
            f"{option('label_column')} gives another."
        )
    labels = labels_in(rows, column)
    worded = (other for other in free if other != column and headers.LABEL_LIKE.search(table.keys[other]))
    names = (
        _class_names(labels, labels_in(rows, other)) for other in worded if table.keys[other] not in headers.TARGET
    )
    return Labelling(labels, column, next(filter(None, names), None))


def labels_in(rows: Sequence[Row], column: int) -> list[Label]:
    return list(map(_as_label, column_of(rows, column)))


def _as_label(text: str) -> Label:
    boxes = _BOXES.fullmatch(text)  # ImageNet's solution files follow the class with each object's box
    return boxes[1] if boxes else as_number(text.replace("\xa0", " "))


def _class_names(labels: list[Label], words: list[Label]) -> list[str] | None:
    """From a column that spells out numeric labels."""
    spelt = {label: word for label, word in zip(labels, words, strict=True) if label != ""}
    names = [name for number in range(len(spelt)) if isinstance(name := spelt.get(number), str) and name]
    return names if len(names) == len(spelt) and _same_classes(labels, words) else None


def _one_hot(table: Table, rows: Sequence[Row], free: Sequence[int]) -> Labelling | None:
    def flag(cells: list[str], column: int) -> bool | None:
        return _FLAG_VALUES.get(str(as_number(cell(cells, column) or "0")).lower())

    columns = [one for one in free if table.keys[one] and all(flag(cells, one) is not None for _, cells in rows)]
    marked = [[column for column in columns if flag(cells, column)] for _, cells in rows]
    columns = [one for one in columns if table.keys[one] != "unlabeled"]  # Roboflow adds it
    if len(columns) < 2 or 2 * len(columns) <= len(free) or not any(marked) or table.header is None:
        return None
    for (line, _), ones in zip(rows, marked, strict=True):
        if len(ones) > 1:
            cure = f"{table.describe()}. Choose one with {option('label_column')}."
            raise table.fault(line, f"marks {len(ones)} classes, and an image has one. {cure}")
    classes = {column: as_number(table.header[column]) for column in columns}
    note(
        f"The columns of {table.path.name} are taken for {len(columns)} classes. "
        f"{option('label_column')} gives one column."
    )
    names = [name for name in classes.values() if isinstance(name, str)]
    return Labelling([classes.get(ones[0], "") if ones else "" for ones in marked], None, names or None)


def _guess(table: Table, columns: dict[int, list[Label]], folders: Sequence[str]) -> int:
    candidates = {at: values for at, values in columns.items() if _could_be_labels(table.keys[at], values)}
    numeric = [at for at, values in columns.items() if re.fullmatch(r"[\d.eE+-]+", str(values[0]))]
    if table.header is None and len(numeric) == _BOX_COLUMNS:
        candidates = {at: values for at, values in candidates.items() if at not in numeric}
    if candidates.get(0) and _counts_rows(candidates[0]):
        del candidates[0]
    if not candidates:
        raise NoLabels(
            f"No column of {table.path} seems to hold labels. {table.describe()}. Give {option('label_column')}."
        )
    hinted = [at for at, values in candidates.items() if _is_hinted(table.keys[at], values)]
    in_folders = len(set(folders)) > 1
    agreeing = [at for at in hinted or candidates if in_folders and _same_classes(candidates[at], folders)]
    require(
        bool(hinted or agreeing or not in_folders),
        f"The labels could be the images' folders, or a column of {table.path}. {table.describe()}. "
        f"Give {option('labels', 'none')} for the folders, or {option('label_column')}.",
    )
    varied = [at for at, values in candidates.items() if len(set(values)) > 1 and not _counts_rows(values)]
    # A number and its name are one label, if the rows show that they go together.
    best, *rest = sorted(agreeing or hinted or varied or candidates, key=lambda at: isinstance(candidates[at][0], str))
    repeats = bool(agreeing or hinted) or len(set(candidates[best])) < len(candidates[best])
    require(
        all(repeats and _same_classes(candidates[best], candidates[other]) for other in rest),
        f"The labels in {table.path} could be in column {' or '.join(map(table.title, sorted([best, *rest])))}. "
        f"{table.describe()}. Choose one with {option('label_column')}.",
    )
    return best


def _could_be_labels(key: str, values: list[Label]) -> bool:
    given = [value for value in values if value != ""]
    words = [value for value in given if isinstance(value, str)]
    odd = any(is_file_name(word) or re.fullmatch(r"[\d.,eE+-]+|[\[{].*|\w+://.*", word) for word in words)
    sentences = sum(len(word.partition(",")[0].split()) for word in words) > _MOST_WORDS * len(given)
    by_cells = 2 * len(given) > len(values) and not odd and not sentences
    return bool(given and not headers.NOT_LABEL.fullmatch(key) and (headers.LABEL_LIKE.search(key) or by_cells))


def _is_hinted(key: str, values: list[Label]) -> bool:
    return bool(headers.LABEL_LIKE.search(key) or WORDNET_ID.fullmatch(str(values[0])))


def _counts_rows(values: list[Label]) -> bool:
    return (
        all(isinstance(value, int) for value in values)
        and len(set(values)) == len(values) > 1
        and (values == sorted(values))
    )


def _same_classes(first: Sequence[Label], second: Sequence[Label]) -> bool:
    return len(set(zip(first, second, strict=True))) == len(set(first)) == len(set(second))
