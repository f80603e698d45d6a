"""Parquet files in Hugging Face's layout."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from epsball.data.dataset import Dataset, numbered
from epsball.data.folders import is_clutter
from epsball.data.sources import ParquetColumn
from epsball.files import RESULT_MARKER
from epsball.messages import EpsballError, first_line, require

_LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "target")


def parquet_files(folder: Path) -> list[Path]:
    """The files in a folder, or one level down, as in a Hub repository."""
    files = sorted(folder.glob("*.parquet")) or sorted(folder.glob("*/*.parquet"))
    return [path for path in files if not is_clutter(path.name) and not (path.parent / RESULT_MARKER).exists()]


def from_parquet(files: Sequence[Path]) -> Dataset:
    import pyarrow as pa
    import pyarrow.parquet as pq

    counts, labels = [], list[Any]()
    for path in files:
        try:
            with pq.ParquetFile(path) as file:
                schema = file.schema_arrow
                label = next((name for name in _LABEL_COLUMNS if name in schema.names), None)
                counts.append(file.metadata.num_rows)
                labels += file.read([label]).column(0).to_pylist() if label else []
        except (pa.ArrowException, OSError) as error:
            raise EpsballError(f"Cannot read {path} as Parquet: {first_line(error)}") from error
    images = [field.name for field in schema if "binary" in str(field.type)]
    require(bool(images), f"{files[0]} has no column of image bytes. Its columns are {schema.names}.")
    require(sum(counts) > 0, f"{files[0]} has no rows.")
    unlabelled = all(value in (None, -1) for value in labels)  # how Hugging Face marks a withheld test set
    require(
        unlabelled or (len(labels) == sum(counts) and all(isinstance(value, int | str) for value in labels)),
        f"The column {label!r} of {files[0]} must hold one class number or name for every image.",
    )
    rows = range(sum(counts))
    return Dataset(
        ParquetColumn(files, counts, images[0]),
        numbered(len(rows)),
        rows,
        None if unlabelled else labels,
        class_names=_class_names(schema, label),
        path=files[0].parent,
    )


def _class_names(schema: Any, label: str | None) -> list[str] | None:
    description = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    names: list[str] | None = description.get("info", {}).get("features", {}).get(label, {}).get("names")
    return names
