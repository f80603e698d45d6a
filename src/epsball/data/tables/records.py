"""The rows of label files that are not lines of cells: JSON, JSON Lines and Parquet."""

import json
from pathlib import Path
from typing import Any

from epsball.data.splits import KINDS
from epsball.data.tables.file_names import is_file_name
from epsball.runtime.messages import EpsballError, first_line


def parquet_records(path: Path) -> list[dict[str, Any]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        return list(pq.read_table(path).to_pylist())
    except (pa.ArrowException, OSError) as error:
        raise EpsballError(f"Cannot read {path} as Parquet: {first_line(error)}") from error


def json_records(text: str, path: Path) -> list[Any]:
    """Dicts, or lists where the values have no names."""
    decoder, values = json.JSONDecoder(object_pairs_hook=lambda pairs: _without_repeats(pairs, path)), []
    position = 0
    try:
        while position < len(text):  # JSON Lines has one value after another
            if text[position].isspace():
                position += 1
                continue
            value, position = decoder.raw_decode(text, position)
            values.append(value)
    except (json.JSONDecodeError, RecursionError) as error:
        raise EpsballError(f"{path} is not JSON: {first_line(error)}.") from None
    is_one_record = len(values) == 1 and path.suffix.lower() != ".json"
    return _records(values[0] if len(values) == 1 and not (is_one_record and isinstance(values[0], dict)) else values)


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
    columns = [list(inner.values()) if isinstance(inner, dict) else inner for inner in nested.values()]
    if len(nested) > 1 and all(_is_column(column) for column in columns):
        return _from_lists(nested, columns)
    return _records(max(nested.values(), key=len))  # the rest describes the data


def _is_column(values: list[Any]) -> bool:
    return not any(isinstance(value, dict | list) for value in values)


def _from_lists(nested: dict[str, Any], columns: list[list[Any]]) -> list[dict[str, Any]]:
    """The images of each class, a record for each image, or a table's columns."""
    if all(isinstance(inner, list) and all(_names_a_file(one) for one in inner) for inner in nested.values()):
        return [{"file": file, "label": label} for label, files in nested.items() for file in files]
    if all(isinstance(inner, dict) and not all(map(str.isdecimal, inner)) for inner in nested.values()):
        if not any(is_file_name(key) for inner in nested.values() for key in inner):
            return [{"file": key, **inner} for key, inner in nested.items()]
        return _records(max(nested.values(), key=len))
    longest = max(map(len, columns))
    whole = {key: column for key, column in zip(nested, columns, strict=True) if len(column) == longest}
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
