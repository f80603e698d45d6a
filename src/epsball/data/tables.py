"""Label tables, as spreadsheets and editors save them."""

import csv
import io
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path, PurePosixPath

from epsball.data.dataset import Dataset, Label
from epsball.data.folders import from_files, image_names, is_clutter
from epsball.files import read_text
from epsball.messages import EpsballError, note, require, some_of

# In order of preference, compared in lower case and without punctuation.
_IMAGE_HEADERS = (
    "filename",
    "filepath",
    "file",
    "imagepath",
    "path",
    "imagename",
    "imageid",
    "image",
    "img",
    "id",
    "name",
)
_LABEL_HEADERS = (
    "truelabel",
    "label",
    "labels",
    "trueclass",
    "class",
    "classid",
    "classname",
    "category",
    "target",
    "y",
)
_TARGET_HEADERS = ("targetclass", "targetlabel", "targetedlabel", "target")
MOST_BYTES = 2**27
"""About two million rows."""

_SEPARATORS = ",;\t|"
_MOST_TITLE_ROWS = 20

Row = tuple[int, list[str]]


def find_table(folder: Path) -> Path | None:
    tables = sorted(p for p in folder.iterdir() if p.suffix.lower() in (".csv", ".tsv") and not is_clutter(p.name))
    require(
        len(tables) < 2, f"{folder} holds several tables: {some_of(t.name for t in tables)}. Choose one with --labels."
    )
    return tables[0] if tables else None


def from_table(table: Path, folder: Path) -> Dataset:
    """The table's images in the table's order. Rows whose image is not in the folder are counted and left out."""
    (image, label, target), rows = _read(table)
    names = image_names(folder)
    files = _index(names)
    found: dict[str, tuple[Label, Label]] = {}
    absent = []
    for line, cells in rows:
        written, text, aim = (cells[at] if at is not None and at < len(cells) else "" for at in (image, label, target))
        place = f"Line {line} of {table}"
        require(len(written) < 5000, f"{place} has a name of {len(written):,} characters. Check its quotes.")
        matches = _matches(written, files)
        require(len(matches) < 2, f"{place} could mean any of {some_of(matches)}. Write the file's full path.")
        if not matches:
            absent.append(written)
            continue
        require(bool(text), f"{place} has no label for {written!r}.")
        entry = (_label(text), _label(aim))
        require(found.setdefault(matches[0], entry)[0] == entry[0], f"{place} gives {written!r} a second label.")
    require(bool(found), f"No image that {table} lists, such as {some_of(absent, 2)}, is in {folder}.")
    if absent:
        note(f"{len(absent)} rows of {table.name} name no image in the folder, such as {some_of(absent, 2)}.")
    if unlisted := [name for name in names if name not in found]:
        note(f"{len(unlisted)} images are not in {table.name} and are left out, such as {some_of(unlisted, 2)}.")
    labels, targets = zip(*found.values(), strict=True)
    data = from_files(folder, list(found), labels)
    # A folder that holds every image, such as images/, is no part of their names.
    top = data.names[0].partition("/")[0] + "/"
    short = [name.removeprefix(top) for name in found] if all(name.startswith(top) for name in found) else data.names
    return replace(data, names=short, targets=None if "" in targets else targets, label_base=0 if 0 in labels else None)


def _read(table: Path) -> tuple[tuple[int, int, int | None], list[Row]]:
    """The image, label and target columns, and the rows below the header with their line numbers."""
    spreadsheet = table.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers")
    require(not spreadsheet, f"{table} is a spreadsheet. Save it as 'CSV UTF-8'.")
    text = read_text(table, MOST_BYTES, "label table")
    for separator in _SEPARATORS:
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        rows = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader if "".join(cells).strip())
        try:
            for _, cells in islice(rows, _MOST_TITLE_ROWS):
                headers = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
                image, label, target = (
                    _column(headers, known) for known in (_IMAGE_HEADERS, _LABEL_HEADERS, _TARGET_HEADERS)
                )
                if image is None or label is None:
                    continue
                require(headers.count(headers[label]) == 1, f"{table} has two columns called {cells[label]!r}.")
                body = list(rows)
                wide = next((line for line, row in body if "".join(row[len(cells) :])), None)
                require(
                    wide is None, f"Line {wide} of {table} has more cells than the header. Quote any {separator!r}."
                )
                return (image, label, None if target == label else target), body
        except csv.Error as error:
            raise EpsballError(f"Line {reader.line_num} of {table} is not CSV: {error}.") from error
    raise EpsballError(f"{table} needs a header row with an image column and a label column, such as 'filename,label'.")


def _column(headers: list[str], known: Sequence[str]) -> int | None:
    return next((headers.index(name) for name in known if name in headers), None)


def _label(text: str) -> Label:
    """Spreadsheets may write the number 12 as 12.0, 12,00 or 1.2E+01."""
    if re.fullmatch(r"[+-]?\d{1,15}([.,]\d{1,2}|\.0+|([.,]\d+)?[eE][+-]?\d\d?)?", text):
        number = float(text.replace(",", "."))
        return int(number) if number.is_integer() else text
    return text


def _plain(name: str) -> str:
    """macOS decomposes accents in file names, and Windows ignores case and writes backslashes."""
    return unicodedata.normalize("NFKC", name).replace("\\", "/").casefold()


def _index(names: Sequence[str]) -> dict[str, list[str]]:
    """Files by every way of writing them: each tail of their path, with and without the suffix."""
    files = defaultdict(list)
    for name in names:
        parts = _plain(name).split("/")
        for tail in ("/".join(parts[start:]) for start in range(len(parts))):
            files[tail].append(name)
            files[tail.rpartition(".")[0]].append(name)
        if (stem := parts[-1].rpartition(".")[0]).isdecimal():
            files[f"\0{int(stem)}"].append(name)
    return files


def _matches(written: str, files: dict[str, list[str]]) -> list[str]:
    path = PurePosixPath(_plain(written))
    if matches := files.get(str(path)):
        return [written] if written in matches else matches
    if isinstance(number := _label(written), int):  # a spreadsheet drops an id's leading zeros
        return files.get(f"\0{number}", [])
    # The path may start outside the folder, as an absolute one does; it must then end in a file's whole name.
    for tail in ("/".join(path.parts[start:]) for start in range(1, len(path.parts))):
        if matches := [name for name in files.get(tail, []) if _plain(name) == tail]:
            return matches
    # An attack's output is PNG whatever its input was, and is scored with the input's table.
    return [name for name in files.get(str(path).rpartition(".")[0], []) if name.endswith(".png")]
