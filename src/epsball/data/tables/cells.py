"""Tables of text cells, as spreadsheets, editors and scripts save them."""

import csv
import io
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

from epsball.data.formats.folders import is_file_name
from epsball.data.tables import headers
from epsball.data.tables.records import json_records, open_parquet
from epsball.runtime.files import read_text
from epsball.runtime.messages import EpsballError, require, some_of

MOST_BYTES = 2**27
"""About two million rows."""

UNPLACED = "does not say which image each label is for. Write a CSV file with the columns 'filename,label' from it."
_JSON = (".json", ".jsonl", ".ndjson")
_UNREAD = {
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods", ".numbers"), "is a spreadsheet. Save it as 'CSV UTF-8'."),
    **dict.fromkeys((".mat", ".npy", ".pkl", ".h5"), UNPLACED),
}
"""Files that may hold labels, and what to do about them."""
SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".parquet", *_JSON, *_UNREAD)

FOREIGN = (".xml", ".gz", ".npz", ".pt", ".pth", ".feather", ".arrow")
"""Formats that are not read either, and hold labels too seldom to be suspected unless their name says so."""

_SEPARATORS = "\t;|,"
_HEAD_ROWS = 200

Row = tuple[int, list[str]]
"""A line's or record's number, and its cells."""


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str] | None
    body: Callable[[], Iterator[Row]]
    """Parsed on demand, since a table beside the images may be large and about something else."""
    unit: str = "Line"
    headerless: "Table | None" = None
    """The other reading, in case the header turns out to be a row like the rest."""

    @cached_property
    def head(self) -> list[Row]:
        return list(islice(self.body(), _HEAD_ROWS))

    @cached_property
    def keys(self) -> list[str]:
        """For each column its plain header, which is empty if there is none."""
        if self.header is not None:
            return [headers.plain(cell) for cell in self.header]
        return [""] * max((len(cells) for _, cells in self.head), default=0)

    def title(self, column: int) -> str:
        return repr(self.header[column]) if self.header and self.header[column] else str(column + 1)

    def fault(self, line: int, problem: str) -> EpsballError:
        return EpsballError(f"{self.unit} {line} of {self.path} {problem}")

    def describe(self) -> str:
        if self.header is not None:
            return f"Its columns are {some_of(self.header, 30)}"
        return f"It has no header, and its first row is {some_of(self.head[0][1], 10)}" if self.head else "It is empty"


def cell(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def column_of(rows: Iterable[Row], column: int) -> list[str]:
    return [cell(cells, column) for _, cells in rows]


def read_table(path: Path, named: Collection[str] = ()) -> Table:
    """`named` are headers that the user has mentioned."""
    suffix = path.suffix.lower()
    require(suffix not in _UNREAD, f"{path} {_UNREAD.get(suffix)}")
    require(suffix not in FOREIGN, f"{path} cannot be read as labels. Write a CSV file with 'filename,label' from it.")
    if suffix == ".parquet":
        with open_parquet(path) as file:
            return from_records(path, file.read().to_pylist())
    text = read_text(path, MOST_BYTES, "label table")
    if suffix in _JSON:
        return from_records(path, json_records(text, path))
    whole = Table(path, None, partial(_rows, text, _separator(text, path), path))
    start = [cells for _, cells in islice(whole.body(), headers.MOST_TITLE_ROWS + 1)]
    if (at := _header_row(start, named)) is None:
        return whole
    return Table(path, start[at], lambda: islice(whole.body(), at + 1, None), headerless=whole)


def from_records(path: Path, records: list[dict[str, Any]] | list[list[Any]]) -> Table:
    header = list(dict.fromkeys(key for record in records if isinstance(record, dict) for key in record))

    def body() -> Iterator[Row]:
        for number, record in enumerate(records, 1):
            values = [record.get(key) for key in header] if isinstance(record, dict) else record
            yield number, [as_text(value) for value in values]

    return Table(path, header or None, body, "Record")


def as_text(value: Any) -> str:
    if isinstance(value, list) and len(value) == 1:
        return as_text(value[0])
    return "" if value is None or value != value else str(value).strip()  # pandas writes a gap as NaN


def _separator(text: str, path: Path) -> str:
    """The one that splits the most lines, or else a space."""
    lines = [line for line in text[:100_000].splitlines() if line.strip()][:_HEAD_ROWS]
    unquoted = [re.sub(r'"[^"]*"', "", line) for line in lines]
    counts = {separator: sum(separator in line for line in unquoted) for separator in _SEPARATORS}
    best = max(counts, key=counts.__getitem__)
    spaced = path.suffix.lower() != ".csv" and 2 * counts[best] < sum(" " in line.strip() for line in lines)
    return " " if spaced or not counts[best] else best


def _rows(text: str, separator: str, path: Path) -> Iterator[Row]:
    lines = io.StringIO(re.sub(r": |[\t\xa0]", " ", text) if separator == " " else text)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        for written in reader:
            cells = [one.strip() for one in written]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield reader.line_num, _rejoined(cells) if separator == " " else cells
    except csv.Error as error:
        raise EpsballError(f"Line {reader.line_num} of {path} is not CSV: {error}.") from error


def _rejoined(cells: list[str]) -> list[str]:
    """A file's name and a class's name may have spaces of their own."""
    end = next((at + 1 for at, text in enumerate(cells[:-1]) if is_file_name(text)), 0)
    if not end or (end > 1 and cells[0].isdecimal()):
        return cells
    rest = cells[end:]
    return [" ".join(cells[:end]), *(rest if _has_number(rest) else [" ".join(rest)])]


def _header_row(rows: list[list[str]], named: Collection[str]) -> int | None:
    known = {*headers.IMAGE, *headers.LABEL, *map(headers.plain, named)} - {"y"}
    first_image = next((at for at, cells in enumerate(rows) if any(map(is_file_name, cells))), len(rows))
    candidates = [at for at in range(first_image) if sum(map(bool, rows[at])) > 1]

    def familiar(at: int) -> int:
        return sum(key in known and not key.isdecimal() for key in map(headers.plain, rows[at]))

    if candidates and familiar(best := max(candidates, key=familiar)):
        return best
    # Otherwise it is the last row of words above the first that has a file's name or a number.
    first_value = next((at for at in candidates if _has_digits(rows[at][0]) or _has_number(rows[at])), first_image)
    above = [at for at in candidates if at < first_value < len(rows)]
    return above[-1] if above else next((at for at in candidates[:1] if _names_labels(rows[at])), None)


def _names_labels(cells: list[str]) -> bool:
    return not _has_digits("".join(cells)) and any(headers.LABEL_LIKE.search(headers.plain(text)) for text in cells)


def _has_number(cells: list[str]) -> bool:
    return any(re.fullmatch(r"[+-]?[\d.,]+([eE][+-]?\d+)?", text) for text in cells)


def _has_digits(text: str) -> bool:
    return any(map(str.isdecimal, text))
