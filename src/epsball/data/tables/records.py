"""The rows of label files that are not lines of cells: JSON, JSON Lines and Parquet."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from epsball.data.formats.folders import is_file_name
from epsball.data.splits import KINDS
from epsball.runtime.messages import EpsballError, first_line

_NOT_SPACE = re.compile(r"\S")


@contextmanager
def open_parquet(source: Any) -> Iterator[Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(source, buffer_size=2**20, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise EpsballError(f"Cannot read {source} as Parquet: {first_line(error)}") from error


def json_records(text: str, path: Path) -> list[Any]:
    """Dicts, or lists where the values have no names."""
    decoder = json.JSONDecoder(object_pairs_hook=lambda pairs: _without_repeats(pairs, path))
    values = []
    position = 0
    try:
        while start := _NOT_SPACE.search(text, position):  # JSON Lines has one value after another
            value, position = decoder.raw_decode(text, start.start())
            values.append(value)
    except (json.JSONDecodeError, RecursionError) as error:
        raise EpsballError(f"{path} is not JSON: {first_line(error)}.") from None
    is_document = len(values) == 1 and (path.suffix.lower() == ".json" or not isinstance(values[0], dict))
    return _records(values[0] if is_document else values)


def _without_repeats(pairs: list[tuple[str, Any]], path: Path) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for key, value in pairs:
        if merged.setdefault(key, value) is not value and merged[key] != value:
            raise EpsballError(f"{path} gives {key!r} two values: {merged[key]!r} and {value!r}.")
    return merged


def _records(value: Any) -> list[Any]:
    if isinstance(value, list):
        return [one if isinstance(one, dict | list) else [one] for one in value]
    if not isinstance(value, dict) or not value:
        return []
    nested = {key: inner for key, inner in value.items() if isinstance(inner, dict | list)}
    if "images" in nested and "annotations" in nested:
        return _from_coco(value)
    if not nested:
        return [{"file": key, "label": label} for key, label in value.items()]
    if any(map(is_file_name, value)):
        return [{"file": key, **(one if isinstance(one, dict) else {"label": one})} for key, one in value.items()]
    if len(nested) > 1 and all(key.lower() in KINDS for key in nested):
        return [_in_split(record, key) for key, inner in nested.items() for record in _records(inner)]
    columns = {key: list(inner.values()) if isinstance(inner, dict) else inner for key, inner in nested.items()}
    is_flat = not any(isinstance(one, dict | list) for column in columns.values() for one in column)
    keyed_by_file = any(is_file_name(key) for inner in nested.values() if isinstance(inner, dict) for key in inner)
    keyed_by_words = all(isinstance(inner, dict) and not all(map(str.isdecimal, inner)) for inner in nested.values())
    if len(nested) == 1 or not is_flat or (keyed_by_words and keyed_by_file):
        return _records(max(nested.values(), key=len))  # the rest describes the data
    if keyed_by_words:
        return [{"file": key, **inner} for key, inner in nested.items()]  # type: ignore[dict-item]
    if all(isinstance(inner, list) and all(map(_names_a_file, inner)) for inner in nested.values()):
        return [{"file": file, "label": label} for label, files in nested.items() for file in files]
    longest = max(map(len, columns.values()))
    whole = {key: column for key, column in columns.items() if len(column) == longest}
    return [dict(zip(whole, row, strict=True)) for row in zip(*whole.values(), strict=True)]


def _names_a_file(value: Any) -> bool:
    return isinstance(value, str) and (is_file_name(value) or "/" in value)


def _in_split(record: Any, split: str) -> Any:
    return {**record, "split": split} if isinstance(record, dict) else [*record, split]


def _from_coco(value: dict[str, Any]) -> list[dict[str, Any]]:
    images, annotations, categories = (
        [record for record in _records(value.get(key)) if isinstance(record, dict)]
        for key in ("images", "annotations", "categories")
    )
    files = {str(image.get("id")): image.get("file_name") for image in images}
    names = {str(category.get("id")): category.get("name") for category in categories}
    return [
        {
            "file": files.get(str(one.get("image_id"))),
            "label": names.get(str(one.get("category_id")), one.get("category_id")),
        }
        for one in annotations
    ]
