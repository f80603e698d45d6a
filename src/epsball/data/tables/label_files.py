"""Telling which of the files beside a folder's images hold their labels, and for which split."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from epsball.data.dataset import Dataset
from epsball.data.formats.folders import image_names, is_file_name
from epsball.data.splits import Request, Splits, already_open, kind_of
from epsball.data.tables import headers
from epsball.data.tables.cells import UNPLACED, Table, read_table
from epsball.data.tables.columns import NoImages, NoLabels, Withheld, known_column, split_column
from epsball.data.tables.discovery import ANY_PURPOSE, SAYS_CLASS_LIST, SAYS_LABELS, is_named_for_labels
from epsball.data.tables.file_names import FileIndex
from epsball.data.tables.listings import listed
from epsball.runtime.messages import EpsballError, note, option, require, some_of, warn

_SAYS_PREDICTIONS = re.compile(r"submi[st]|predict", re.IGNORECASE)
_SAYS_TEMPLATE = re.compile(r"sample|example|template|dummy", re.IGNORECASE)


@dataclass
class LabelFiles:
    """Each file is kept with the kind of split that it is named after, or None."""

    folder: Path
    request: Request
    chosen: bool = False
    """A file that the user has chosen must give labels. One that was found may be about something else."""
    scope: Sequence[Path] = ()
    """Limits the search for images to some of the folder's sub-folders."""
    split_lists: list[Table] = field(default_factory=list)
    """Files that only say which images are in which split."""
    _tables: list[tuple[str | None, Table]] = field(default_factory=list)
    _problems: list[tuple[str | None, EpsballError]] = field(default_factory=list)
    """Why a file that seems to hold labels gave none."""
    _indexes: dict[tuple[Path, ...], FileIndex] = field(default_factory=dict)

    def read(self, paths: Sequence[Path]) -> "LabelFiles":
        for path in paths:
            if self.chosen or not _SAYS_PREDICTIONS.search(path.stem):
                self._add(path)
            else:
                note(f"{path.name} is taken for predictions, not for labels. {option('labels')} reads it all the same.")
        return self

    def splits(self, split_folders: Sequence[Path]) -> Splits:
        """A file that is named after a split goes before one that is for them all."""
        shared = self._read_tables(None, ())
        kinds = sorted({kind for kind, _ in (*self._tables, *self._problems) if kind})

        def open_split(kind: str) -> Dataset | None:
            own = list(self._read_tables(kind, [one for one in split_folders if kind_of(one.name) == kind]).values())
            if len(own) > 1:  # the file's name says what the split is, whichever folders its images are in
                labelled = next(data for data in own if data.labels is not None)
                return replace(labelled, rows=range(len(labelled.names)))
            return own[0] if own else next((data for name, data in shared.items() if kind_of(name) == kind), None)

        others = {name: data for name, data in shared.items() if kind_of(name) not in kinds}
        return {**already_open(others), **{kind: partial(open_split, kind) for kind in kinds}}

    def report_unused(self, data: Dataset | None, kind: str | None = None) -> None:
        """Labels that could not be read stop the job, unless there are others. With `kind`, only that split's."""
        for problem in (problem for own, problem in self._problems if kind in (None, own)):
            require(
                data is not None and data.labels is not None,
                f"{problem} If it has no labels for these images, give {option('labels', 'none')}.",
            )
            if kind is None:
                warn(f"A file beside the images was not used. {problem}")

    def _add(self, path: Path) -> None:
        kind = kind_of(path.stem)
        try:
            table = read_table(path, self.request.columns)
            has_splits = split_column(table, self.request) is not None
        except EpsballError as error:
            is_table = path.suffix.lower() not in ANY_PURPOSE and not self.scope
            self._failed(kind, error, serious=is_table or is_named_for_labels(path))
            return
        lists_one_split = kind is not None and len(table.keys) == 1 and not _is_bare_labels(table)
        lists_splits = has_splits and len(table.keys) == 2
        if not self.chosen and (lists_one_split or lists_splits):
            self.split_lists.append(table)
        else:
            self._tables.append((None if has_splits else kind, table))

    def _read_tables(self, kind: str | None, places: Sequence[Path]) -> dict[str, Dataset]:
        """The splits in the table of this kind. Its images are looked for in `places` first."""
        found = {}
        for table in (table for own, table in self._tables if own == kind):
            try:
                found[table.path.name] = self._read_table(table, places)
            except NoImages as error:
                unplaced = EpsballError(f"{table.path} {UNPLACED}") if _is_bare_labels(table) else None
                self._failed(kind, unplaced or error, serious=_seems_needed(table))
                if not self.scope and (table.path.suffix.lower() not in ANY_PURPOSE or _has_file_names(table)):
                    note(str(error))
            except NoLabels as error:
                could_be_labels = not self._is_part(table)
                is_fault = could_be_labels and not isinstance(error, Withheld) and _promises_labels(table, kind)
                self._failed(kind, error, serious=is_fault)
                if could_be_labels and len(table.keys) > 1:
                    note(str(error))
        require(
            len(found) < 2 or len({repr(_contents(splits)) for splits in found.values()}) == 1,
            f"{self.folder} holds several tables: {some_of(found)}. Choose one with {option('labels')}.",
        )
        return next(iter(found.values()), {})

    def _read_table(self, table: Table, places: Sequence[Path]) -> dict[str, Dataset]:
        path = table.path
        if not self.chosen and SAYS_CLASS_LIST.search(path.name) and not _has_file_names(table):
            raise NoImages(f"{path} lists classes.")  # whose numbers may be those of images too
        if self._is_part(table) and known_column(table, headers.LABEL) is None:
            raise NoLabels(f"{path} has no labels.")
        expected = bool(self.chosen or self.request.columns or _has_label_header(table) or is_named_for_labels(path))
        try:
            splits = listed(table, self.folder, self._index(places), self.request, expected)
        except NoImages:
            if not places:
                raise
            return self._read_table(table, ())  # a validation table may list some of the training folder
        labels = [label for data in splits.values() for label in data.labels or ()]
        # As with ImageNet's test.txt, zeros may stand in for a test split's labels.
        is_stand_in = kind_of(path.stem) == "test" and labels[:2] == [0, 0] and len(self._tables) > 1
        if not self.chosen and len(set(labels)) == 1 and (is_stand_in or _SAYS_TEMPLATE.search(path.stem)):
            raise (Withheld if is_stand_in else NoLabels)(
                f"{path} gives every image one label, so it is taken for a template."
            )
        return splits

    def _is_part(self, table: Table) -> bool:
        """A competition's test table is its training table without the labels."""
        return table.header is not None and any(set(table.keys) < set(other.keys) for _, other in self._tables)

    def _index(self, places: Sequence[Path]) -> FileIndex:
        places = tuple(places or self.scope)
        if places not in self._indexes:
            within = [f"{place.name}/{name}" for place in places for name in image_names(place)]
            self._indexes[places] = FileIndex(within if places else image_names(self.folder))
        return self._indexes[places]

    def _failed(self, kind: str | None, error: EpsballError, serious: bool) -> None:
        if self.chosen:
            raise error
        if serious:
            self._problems.append((kind, error))


def _contents(splits: dict[str, Dataset]) -> dict[str, object]:
    return {
        name: data.labels and sorted((data.names[row], str(data.labels[row])) for row in data.rows)
        for name, data in splits.items()
    }


def _has_file_names(table: Table) -> bool:
    return any(is_file_name(text) for _, cells in table.head for text in cells)


def _has_label_header(table: Table) -> bool:
    return any(map(headers.LABEL_LIKE.search, table.keys))


def _seems_needed(table: Table) -> bool:
    """For a table that names none of the images."""
    has_labels = len(table.keys) > 1 and (_has_label_header(table) or _has_file_names(table))
    seems_labelled = is_named_for_labels(table.path) and (has_labels or not table.keys or _is_bare_labels(table))
    return seems_labelled or ("split" in table.path.stem.lower() and table.header is None and len(table.keys) == 2)


def _promises_labels(table: Table, kind: str | None) -> bool:
    """For a table that names images, and has no column that seems to be their labels."""
    by_name = bool(SAYS_LABELS.search(table.path.stem)) and "metadata" not in table.path.stem.lower()
    return by_name or (kind is not None and table.header is None and len(table.keys) > 1)


def _is_bare_labels(table: Table) -> bool:
    """One column of labels, whose order may not be that of the files. A list of classes or images repeats none."""
    values = [cells[0] for _, cells in table.head if cells]
    are_numbers = all(map(str.isdecimal, values)) and bool(SAYS_LABELS.search(table.path.stem))
    return len(table.keys) == 1 and (are_numbers or len(set(values)) < len(values))
