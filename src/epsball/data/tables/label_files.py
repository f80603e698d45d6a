"""The files beside a folder's images that may hold their labels."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from epsball.data.dataset import Dataset
from epsball.data.decoding import SUFFIXES
from epsball.data.formats.folders import LABEL_FOLDERS, image_names, is_clutter
from epsball.data.request import Request
from epsball.data.splits import kind_of
from epsball.data.tables import cells, headers
from epsball.data.tables.cells import Table, cell, read_table
from epsball.data.tables.columns import NoImages, NoLabels, known_column, split_column
from epsball.data.tables.file_names import FileIndex, is_file_name
from epsball.data.tables.listings import listed
from epsball.runtime.files import RESULT_MARKER
from epsball.runtime.messages import EpsballError, note, require, silenced, some_of, warn

_DOCUMENT = re.compile(r"read.?me|licen[cs]e|copying|credits|citation|changelog|requirements", re.IGNORECASE)
_PLACEHOLDER = re.compile(r"submi[st]|predict", re.IGNORECASE)
_TEMPLATE = re.compile(r"sample|example|template|dummy", re.IGNORECASE)
_LABELS = re.compile(r"label|annot|truth|solution|metadata|(\b|_)gt(\b|_)", re.IGNORECASE)
_CLASS_LIST = re.compile(
    r"^(class(es|_?names|_?list)|label_?(map|names)|categories|words|wnids)$|synset", re.IGNORECASE
)
_ANY_PURPOSE = (".txt", ".lst", ".json", ".mat", ".npy", ".pkl", ".h5")
_ONLY_BY_NAME = ("", ".dat", ".labels", ".yaml", ".yml", *cells.FOREIGN)
_MOST_FILES = 50


def find_label_files(folder: Path) -> list[Path]:
    entries = sorted(entry for entry in folder.iterdir() if not is_clutter(entry.name))
    pictured = {entry.stem for entry in entries if entry.suffix.lower() in SUFFIXES}
    for inner in [entry for entry in entries if entry.name.lower() in LABEL_FOLDERS and entry.is_dir()]:
        held = sorted(entry for entry in inner.iterdir() if not is_clutter(entry.name))
        entries += held if len(held) <= _MOST_FILES else []
    files = [entry for entry in entries if _may_hold_labels(entry) and entry.is_file()]
    if own := [file.name for file in files if file.stem in pictured and file.suffix.lower() in _ANY_PURPOSE]:
        note(f"Files that belong to one image, such as {own[0]!r}, are not read. Labels go in one table.")
    return [file for file in files if file.name not in own and not _DOCUMENT.match(file.name)]


def _may_hold_labels(path: Path) -> bool:
    suffix = path.suffix.lower()
    return suffix in cells.SUFFIXES or (suffix in _ONLY_BY_NAME and _LABELS.search(path.name) is not None)


def find_label_files_above(folder: Path) -> list[Path]:
    """The folder above may be anything, such as a home folder, so a crowded one is searched by name."""
    if os.path.exists(folder.parent / RESULT_MARKER) or not os.access(folder.parent, os.R_OK):
        return []
    with silenced():
        paths = find_label_files(folder.parent)
    return paths if len(paths) <= _MOST_FILES else list(filter(_is_named_for_labels, paths))


def _is_named_for_labels(path: Path) -> bool:
    return bool(kind_of(path.stem) or _LABELS.search(path.stem)) and not _CLASS_LIST.search(path.stem)


class LabelFiles:
    """A file that the user has chosen must give labels. One that was found may be about something else."""

    def __init__(
        self, folder: Path, paths: Sequence[Path], request: Request, chosen: bool = False, scope: Sequence[Path] = ()
    ) -> None:
        """`scope` limits the search for images to some of the folder's sub-folders."""
        self._folder, self._request = folder, request
        self._chosen, self._scope = chosen, scope
        self._tables: list[tuple[str | None, Table]] = []
        self._indexes: dict[tuple[Path, ...], FileIndex] = {}
        self._problems: list[tuple[str | None, str]] = []
        """Why a file that seems to hold labels gave none, with the split that it is for."""
        for path in paths:
            if not chosen and _PLACEHOLDER.search(path.stem):
                note(f"{path.name} is taken for predictions, not for labels. --labels reads it all the same.")
                continue
            kind = kind_of(path.stem)
            try:
                table = read_table(path, request.columns)
                self._tables.append((kind if split_column(table, request) is None else None, table))
            except EpsballError as error:
                is_table = path.suffix.lower() not in _ANY_PURPOSE and not scope
                self._failed(kind, error, serious=is_table or _is_named_for_labels(path))

    @property
    def kinds(self) -> set[str]:
        """The splits that have files of their own."""
        return {kind for kind, _ in (*self._tables, *self._problems) if kind is not None}

    def shared(self) -> dict[str, Dataset]:
        """The splits in the file that is not named after one."""
        return self._splits(None, ())

    def of_split(self, kind: str, places: Sequence[Path]) -> Dataset | None:
        """From the file that is named after a split. The images are looked for in `places`, or else anywhere."""
        splits = list(self._splits(kind, places).values())
        if len(splits) < 2:
            return splits[0] if splits else None
        # The file's name says what the split is, whichever folders its images are in.
        labelled = next(split for split in splits if split.labels is not None)
        return replace(labelled, rows=range(len(labelled.names)))

    def account_for(self, data: Dataset | None, kind: str | None = None) -> None:
        """Labels that could not be read stop the job, unless there are others. With `kind`, only that split's."""
        problems = [text for own, text in self._problems if kind in (None, own)]
        if problems and (data is None or data.labels is None):
            raise EpsballError(f"{problems[0]} If it has no labels for these images, give --labels none.")
        for text in problems if kind is None else ():
            warn(f"A file beside the images was not used. {text}")

    def _splits(self, kind: str | None, places: Sequence[Path]) -> dict[str, Dataset]:
        found = {}
        for table in (table for own, table in self._tables if own == kind):
            try:
                splits = self._listed(table, places)
                labels = {label for data in splits.values() for label in data.labels or ()}
                if not self._chosen and _TEMPLATE.search(table.path.stem) and len(labels) == 1:
                    raise NoLabels(f"{table.path} gives every image one label, so it is taken for a template.")
                found[table.path.name] = splits
            except NoImages as error:
                self._failed(kind, _unplaced(table) or error, serious=_seems_labelled(table))
                if not self._scope and (table.path.suffix.lower() not in _ANY_PURPOSE or _has_file_names(table)):
                    note(str(error))
            except NoLabels as error:
                promised = bool(_LABELS.search(table.path.stem)) and "metadata" not in table.path.stem.lower()
                promised |= kind is not None and table.header is None and len(table.keys) > 1
                self._failed(kind, error, serious=promised and not self._is_part(table))
                if len(table.keys) > 1 and not self._is_part(table):
                    note(str(error))
        contents = {repr(_contents(splits)) for splits in found.values()} if len(found) > 1 else {}
        require(len(contents) < 2, f"{self._folder} holds several tables: {some_of(found)}. Choose one with --labels.")
        return next(iter(found.values()), {})

    def _listed(self, table: Table, places: Sequence[Path]) -> dict[str, Dataset]:
        if not self._chosen and _CLASS_LIST.search(table.path.stem) and not _has_file_names(table):
            raise NoImages(f"{table.path} lists classes.")  # whose numbers may be those of images too
        if self._is_part(table) and known_column(table, headers.LABEL) is None:
            raise NoLabels(f"{table.path} has no labels.")
        hinted = self._request.columns or any(map(headers.LABEL_LIKE.search, table.keys))
        expected = bool(self._chosen or hinted or _is_named_for_labels(table.path))
        try:
            return listed(table, self._folder, self._index(places), self._request, expected)
        except NoImages:
            # A validation table may list some of the training folder.
            if not places:
                raise
            return listed(table, self._folder, self._index(()), self._request, expected)

    def _is_part(self, table: Table) -> bool:
        """A competition's test table is its training table without the labels."""
        return table.header is not None and any(set(table.keys) < set(other.keys) for _, other in self._tables)

    def _index(self, places: Sequence[Path]) -> FileIndex:
        places = places or self._scope
        if (key := tuple(places)) not in self._indexes:
            within = [f"{place.name}/{name}" for place in places for name in image_names(place)]
            self._indexes[key] = FileIndex(within if places else image_names(self._folder))
        return self._indexes[key]

    def _failed(self, kind: str | None, error: EpsballError, serious: bool) -> None:
        if self._chosen:
            raise error
        if serious:
            self._problems.append((kind, str(error)))


def _contents(splits: dict[str, Dataset]) -> dict[str, object]:
    return {
        name: data.labels and sorted((data.names[row], str(data.labels[row])) for row in data.rows)
        for name, data in splits.items()
    }


def _has_file_names(table: Table) -> bool:
    return any(is_file_name(text) for _, cells in table.head for text in cells)


def _seems_labelled(table: Table) -> bool:
    """For a table that names none of the images."""
    if not _is_named_for_labels(table.path):
        return False
    has_labels = any(map(headers.LABEL_LIKE.search, table.keys)) or _has_file_names(table)
    return not table.keys or (len(table.keys) > 1 and has_labels) or _unplaced(table) is not None


def _unplaced(table: Table) -> EpsballError | None:
    """A bare column of labels, whose order may not be that of the files. A list of classes repeats none."""
    values = [cell(cells, 0) for _, cells in table.head]
    if len(table.keys) != 1 or (len(set(values)) == len(values) and not all(map(str.isdecimal, values))):
        return None
    return EpsballError(f"{table.path} {cells.UNREAD['.mat']}")
