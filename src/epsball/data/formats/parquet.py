"""Parquet files that hold the pictures themselves, as in Hugging Face's layout."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from torch import Tensor

from epsball.core.preprocessing import Preprocessing
from epsball.data.dataset import Dataset, numbered
from epsball.data.formats.folders import entries_of
from epsball.data.sources import decode_all, stamp_of
from epsball.data.splits import Request, by_row, choose, choose_files
from epsball.data.tables import headers
from epsball.data.tables.cells import Table, as_text, from_records
from epsball.data.tables.columns import WITHHELD, NoLabels, known_column, labelling, split_column, split_of
from epsball.data.tables.records import open_parquet
from epsball.runtime.files import RESULT_MARKER
from epsball.runtime.messages import EpsballError, note, require


@dataclass(eq=False)
class ParquetColumn:
    """Encoded pictures in a column of Parquet files. Reading in rising order makes one pass over them."""

    paths: Sequence[Path]
    counts: Sequence[int]
    column: str
    _batches: Iterator[dict[int, Any]] = field(default_factory=lambda: iter(()))
    _held: dict[int, Any] = field(default_factory=dict, repr=False)
    """The cells of the latest batch, by row."""

    _ROWS_PER_READ = 128

    def read(self, rows: Sequence[int], preprocessing: Preprocessing) -> Tensor:
        encoded = {row: self._bytes(row) for row in sorted(rows)}
        return decode_all([encoded[row] for row in rows], [f"row {row}" for row in rows], preprocessing)

    def stamp(self) -> str:
        return stamp_of(self.paths)

    def _bytes(self, row: int) -> bytes:
        if row not in self._held:
            if not self._held or not 0 < row - min(self._held) < 100 * self._ROWS_PER_READ:
                self._batches = self._batches_from(row)
            self._held = {}  # after an error the batches have ended, so the next read must start again
            self._held = next(batch for batch in self._batches if row in batch)
        cell = self._held[row]
        if not isinstance(encoded := cell.get("bytes") if isinstance(cell, dict) else cell, bytes):
            raise EpsballError(f"Row {row} of the Parquet data holds no image bytes.")
        return encoded

    def _batches_from(self, row: int) -> Iterator[dict[int, Any]]:
        for path, count, end in zip(self.paths, self.counts, accumulate(self.counts), strict=True):
            if row < end:
                yield from self._batches_in(path, end - count, row)

    def _batches_in(self, path: Path, start: int, row: int) -> Iterator[dict[int, Any]]:
        """From the row group that has `row` onwards, in a file whose rows count from `start`."""
        with open_parquet(path) as file:
            for group in range(file.num_row_groups):
                if start + (size := file.metadata.row_group(group).num_rows) <= row:
                    start += size
                    continue
                for batch in file.iter_batches(self._ROWS_PER_READ, [group], [self.column], use_threads=False):
                    yield dict(enumerate(batch.column(0).to_pylist(), start))
                    start += len(batch)


def from_parquet_folder(folder: Path, request: Request) -> Dataset | None:
    """The files in a folder, or one level down, as in a Hub repository."""
    found = entries_of(folder, "*.parquet") or entries_of(folder, "*/*.parquet")
    files = [path for path in found if not (path.parent / RESULT_MARKER).exists() and holds_pictures(path)]
    return choose_files(files, from_parquet_files, request)


def holds_pictures(path: Path) -> bool:
    """Other files are label tables."""
    with open_parquet(path) as file:
        return bool(_picture_columns(file.schema_arrow))


def from_parquet_files(files: Sequence[Path], request: Request) -> Dataset:
    counts = []
    for path in files:
        with open_parquet(path) as file:
            schema = file.schema_arrow
            counts.append(file.metadata.num_rows)
    pictures = _picture_columns(schema)
    require(bool(pictures), f"{files[0]} has no column of image bytes. Its columns are {schema.names}.")
    require(sum(counts) > 0, f"{files[0]} has no rows.")
    image = request.image_column or pictures[0]
    require(image in pictures, f"{files[0]} has no images in a column {image!r}. It has them in {pictures}.")
    with open_parquet(files[0]) as file:
        table = _first_rows(file, files[0])
    label = _label_column(table, schema, request)
    data = Dataset(
        ParquetColumn(files, counts, image),
        numbered(sum(counts)),
        range(sum(counts)),
        labels=[_whole(value) for value in _column(files, label)] if label else None,
        class_names=_features(schema).get(label, {}).get("names"),
        path=files[0].parent,
    )
    if (split := split_column(table, request)) is None:
        return _checked(data, label, files[0])
    parts = [split_of(table.keys[split], as_text(value)) for value in _column(files, (table.header or [])[split])]
    splits = by_row(data, enumerate(parts), request)
    return choose({name: partial(_checked, some, label, files[0]) for name, some in splits.items()}, request)


def has_labels(source: Any, path: Path, request: Request) -> bool:
    """Judged by the start of an open file, without reading any picture."""
    with open_parquet(source) as file:
        label = _label_column(_first_rows(file, path), file.schema_arrow, request)
        first_labels = file.read_row_group(0, [label]).column(0).to_pylist() if label else []
    return any(value not in WITHHELD for value in first_labels)


def _checked(data: Dataset, label: str | None, path: Path) -> Dataset:
    used = [data.labels[row] for row in data.rows] if data.labels else []
    if all(value in WITHHELD for value in used):
        return replace(data, labels=None)
    require(
        all(isinstance(value, int | str) for value in used),
        f"The column {label!r} of {path} must hold one class number or name for every image.",
    )
    # The rows of another split, whose labels are withheld, still need an entry.
    in_use = set(data.rows)
    labels = [used[0] if one in WITHHELD and row not in in_use else one for row, one in enumerate(data.labels or ())]
    return replace(data, labels=labels)


def _whole(value: Any) -> Any:
    """pandas turns a column of whole numbers into floats if it has a gap."""
    return int(value) if isinstance(value, bool | float) and value % 1 == 0 else value


def _label_column(table: Table, schema: Any, request: Request) -> str | None:
    declared = [name for name, feature in _features(schema).items() if feature.get("_type") == "ClassLabel"]
    is_named = bool(request.label_column) or known_column(table, headers.LABEL) is not None
    if not is_named and len(declared) == 1:
        return declared[0]
    if not table.header or not (is_named or request.reads_label_files):
        return None
    try:
        column = labelling(table, table.head, [split_column(table, request)], request).column
    except NoLabels as error:
        note(str(error))
        return None
    require(column is not None, f"{table.path} has a column for each class. Write the classes in one column, 'label'.")
    return table.header[column or 0]


def _first_rows(file: Any, path: Path) -> Table:
    """Without the pictures."""
    names = [name for name in file.schema_arrow.names if name not in _picture_columns(file.schema_arrow)]
    return from_records(path, file.read_row_group(0, names).slice(0, 1000).to_pylist() if file.num_row_groups else [])


def _column(files: Sequence[Path], name: str) -> list[Any]:
    values = []
    for path in files:
        with open_parquet(path) as file:
            require(name in file.schema_arrow.names, f"{path} has no column {name!r}, as {files[0].name} does.")
            values += file.read([name]).column(0).to_pylist()
    return values


def _picture_columns(schema: Any) -> list[str]:
    return [column.name for column in schema if "binary" in str(column.type)]


def _features(schema: Any) -> dict[str | None, Any]:
    description = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = description.get("info", {}).get("features", {})
    return {name: feature for name, feature in features.items() if isinstance(feature, dict)}
