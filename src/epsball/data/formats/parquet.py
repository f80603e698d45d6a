"""Parquet files that hold the pictures themselves, as in Hugging Face's layout."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from epsball.data.dataset import Dataset, numbered
from epsball.data.formats.folders import is_clutter
from epsball.data.request import Request
from epsball.data.sources import ParquetColumn
from epsball.data.splits import UNSPLIT, by_split, choose
from epsball.data.tables import headers
from epsball.data.tables.cells import Table, as_text, from_records
from epsball.data.tables.columns import NoLabels, known_column, labelling, named_column, split_column, split_of
from epsball.data.tables.listings import by_part
from epsball.runtime.files import RESULT_MARKER
from epsball.runtime.messages import EpsballError, first_line, note, require


def from_parquet_folder(folder: Path, request: Request) -> Dataset | None:
    """The files in a folder, or one level down, as in a Hub repository."""
    found = sorted(folder.glob("*.parquet")) or sorted(folder.glob("*/*.parquet"))
    files = [path for path in found if not is_clutter(path.name) and not (path.parent / RESULT_MARKER).exists()]
    files = [path for path in files if holds_pictures(path)]
    if not files:
        return None
    splits = by_split(files, request.split)
    if set(splits) == {UNSPLIT}:
        return from_parquet_files(files, request)
    inner = replace(request, split=None)
    return choose({name: partial(from_parquet_files, some, inner) for name, some in splits.items()}, request)


def holds_pictures(path: Path) -> bool:
    """Other files are label tables."""
    with _opened(path) as file:
        return bool(_picture_columns(file.schema_arrow))


def from_parquet_files(files: Sequence[Path], request: Request) -> Dataset:
    counts = []
    for path in files:
        with _opened(path) as file:
            schema = file.schema_arrow
            counts.append(file.metadata.num_rows)
    pictures = _picture_columns(schema)
    require(bool(pictures), f"{files[0]} has no column of image bytes. Its columns are {schema.names}.")
    require(sum(counts) > 0, f"{files[0]} has no rows.")
    image = request.image_column or pictures[0]
    require(image in pictures, f"{files[0]} has no images in a column {image!r}. It has them in {pictures}.")
    with _opened(files[0]) as file:
        table = _first_rows(file, files[0])
        label = _label_column(table, schema, request)
    labels = [_whole(value) for value in _column(files, label)] if label else None
    rows = range(sum(counts))
    data = Dataset(
        ParquetColumn(files, counts, image),
        numbered(len(rows)),
        rows,
        labels,
        class_names=_features(schema).get(label, {}).get("names"),
        path=files[0].parent,
    )
    if (split := split_column(table, request)) is None:
        return _checked(data, label, files[0])
    name = (table.header or [])[split]
    parts = [split_of(table.keys[split], as_text(value)) for value in _column(files, name)]
    splits = by_part(data, parts, request)
    return choose({part: partial(_checked, some, label, files[0]) for part, some in splits.items()}, request)


def has_labels(source: Any, path: Path, request: Request) -> bool:
    """Judged by the start of an open file, without reading any picture."""
    with _opened(source) as file:
        label = _label_column(_first_rows(file, path), file.schema_arrow, request)
        return label is not None and not _is_withheld(file.read_row_group(0, [label]).column(0).to_pylist())


def _is_withheld(labels: Sequence[Any]) -> bool:
    return all(value in (None, -1, "") for value in labels)


def _checked(data: Dataset, label: str | None, path: Path) -> Dataset:
    used = [data.labels[row] for row in data.rows] if data.labels else []
    if _is_withheld(used):
        return replace(data, labels=None)
    require(
        all(isinstance(value, int | str) for value in used),
        f"The column {label!r} of {path} must hold one class number or name for every image.",
    )
    if len(used) == len(data.names):
        return data
    # Rows of a split whose labels are withheld still need an entry.
    return replace(data, labels=[used[0] if _is_withheld([label]) else label for label in data.labels or ()])


def _whole(value: Any) -> Any:
    """pandas turns a column of whole numbers into floats if it has a gap."""
    return int(value) if isinstance(value, bool | float) and value % 1 == 0 else value


def _label_column(table: Table, schema: Any, request: Request) -> str | None:
    names = table.header or []
    if request.label_column:
        return names[named_column(table, request.label_column, "--label-column")]
    if (known := known_column(table, headers.LABEL)) is not None:
        return names[known]
    declared = [name for name, feature in _features(schema).items() if feature.get("_type") == "ClassLabel"]
    if len(declared) == 1:
        return str(declared[0])
    if not names or not request.reads_label_files:
        return None
    try:
        column = labelling(table, table.head, [split_column(table, request)], request).column
    except NoLabels as error:
        note(str(error))
        return None
    require(column is not None, f"{table.path} has a column for each class. Write the classes in one column, 'label'.")
    return names[column or 0]


def _first_rows(file: Any, path: Path) -> Table:
    """Without the pictures."""
    names = [name for name in file.schema_arrow.names if name not in _picture_columns(file.schema_arrow)]
    return from_records(path, file.read_row_group(0, names).slice(0, 1000).to_pylist() if file.num_row_groups else [])


def _column(files: Sequence[Path], name: str) -> list[Any]:
    values = []
    for path in files:
        with _opened(path) as file:
            require(name in file.schema_arrow.names, f"{path} has no column {name!r}, as {files[0].name} does.")
            values += file.read([name]).column(0).to_pylist()
    return values


def _picture_columns(schema: Any) -> list[str]:
    return [field.name for field in schema if "binary" in str(field.type)]


def _features(schema: Any) -> dict[str | None, Any]:
    description = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = description.get("info", {}).get("features", {})
    return {name: feature for name, feature in features.items() if isinstance(feature, dict)}


@contextmanager
def _opened(source: Any) -> Iterator[Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(source) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise EpsballError(f"Cannot read {source} as Parquet: {first_line(error)}") from error
