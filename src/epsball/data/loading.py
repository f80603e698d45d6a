"""`dataset`: from every way of naming data to the format that reads it."""

import os
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from epsball.data.dataset import Dataset, from_tensors, whole_numbers
from epsball.data.formats import arrays, folders, hub, layouts, parquet, remote, streams
from epsball.data.splits import Request
from epsball.data.tables import cells
from epsball.runtime.messages import option, require

NO_TABLE = "none"


def dataset(
    images: Any,
    labels: Any = None,
    *,
    label_base: int | None = None,
    split: str | None = None,
    skip: int = 0,
    limit: int | None = None,
    training: bool = False,
    image_column: str | int | None = None,
    label_column: str | int | None = None,
    split_column: str | int | None = None,
) -> Dataset:
    """Images and labels for any call, read from disk as they are needed.

    `images` is a tensor, a torch Dataset or DataLoader, a list of pictures or paths, an image file, a folder of images
    or of class folders, a folder with a label table, Parquet, .npz, .npy, a Hub data set, or "cifar10", "cifar100" or
    "mnist". `labels` is a table's path, one class number per image, or "none" to read no label file. `label_base` says
    whether numbers count from 0 or 1; for a table, the model settles that by default. `split` defaults to the test
    split, or with `training` to the training split. `skip` and `limit` take a range that keeps the mix of classes.
    A table's columns are found from what they hold, unless they are given by header or by number from 1.
    """
    require(label_base in (None, 0, 1), f"{option('label_base')} is 0 or 1, not {label_base}.")
    names_a_table = isinstance(labels, str | PathLike)
    request = Request(
        split,
        training,
        image_column=_text(image_column),
        label_column=_text(label_column),
        split_column=_text(split_column),
        reads_label_files=not (names_a_table and str(labels).lower() == NO_TABLE),
    )
    table = Path(labels).expanduser() if names_a_table and request.reads_label_files else None
    numbers = None if names_a_table else labels

    if isinstance(images, str | PathLike):
        data = _by_name(images, table, request)
    else:
        require(table is None, "A label table names image files. Give tensors one class number per image.")
        if numbers is None and streams.is_stream(images) and not _is_paths(images):
            # A stream is read at once, so it takes its own sample.
            return replace(streams.from_stream(images, skip, limit), label_base=label_base or 0)
        data = _from_memory(images)
    if numbers is not None:
        given = dict(zip(data.rows, whole_numbers(numbers, len(data), "labels"), strict=True))
        every_row = [given.get(row, 0) for row in range(len(data.names))]
        data = replace(data, labels=every_row, label_base=0, other_labels=None)
    require(
        data.labels is not None or label_column is None or split is not None,
        f"No table beside the images has the column {label_column!r}. Give the table with {option('labels')}.",
    )
    return (data if label_base is None else _counting_from(data, label_base)).subset(skip, limit)


def _by_name(name: str | PathLike[str], table: Path | None, request: Request) -> Dataset:
    if remote.is_remote(name) and table is None:
        return remote.from_official_name(str(name), request) or hub.from_hub(str(name), request)
    path = Path(name).expanduser()
    require(os.path.exists(path), f"There is no file or folder at {path}.")
    if table is None and (archived := remote.from_archive(path, request)):
        return archived
    if not path.is_dir():
        return _from_file(path, table, request)
    may_hold_arrays = table is None and not folders.holds_images(path)
    return (may_hold_arrays and arrays.from_folder(path, request)) or layouts.open_folder(path, table, request)


def _from_file(path: Path, table: Path | None, request: Request) -> Dataset:
    suffix = path.suffix.lower()
    if suffix == ".npy":
        return arrays.from_npy(path, table, request)
    if suffix in cells.SUFFIXES and not (suffix == ".parquet" and parquet.holds_pictures(path)):
        lies_apart = path.parent.name.lower() in folders.LABEL_FOLDERS and not folders.holds_images(path.parent)
        return layouts.open_folder(path.parent.parent if lies_apart else path.parent, path, request)
    if table is not None:
        require(folders.is_file_name(path.name), f"A label table names image files, and {path} is none.")
        return layouts.listed_image(path, table, request)
    if suffix == ".npz":
        return arrays.from_npz(path, request)
    if suffix == ".parquet":
        return parquet.from_parquet_files([path], request)
    return folders.from_files(path.parent, [path.name])


def _from_memory(images: Any) -> Dataset:
    if isinstance(images, Dataset):
        return images
    if _is_paths(images):
        paths = [Path(one).expanduser().absolute() for one in images]
        folder = Path(os.path.commonpath([path.parent for path in paths]))
        return folders.from_files(folder, [path.relative_to(folder).as_posix() for path in paths])
    return streams.from_stream(images) if streams.is_stream(images) else from_tensors(images)


def _is_paths(images: Any) -> bool:
    return isinstance(images, list | tuple) and bool(images) and all(isinstance(one, str | PathLike) for one in images)


def _counting_from(data: Dataset, base: int) -> Dataset:
    def open_test() -> Dataset | None:
        test = data.test() if data.test else None
        return test and replace(test, label_base=base)

    return replace(data, label_base=base, test=data.test and open_test)


def _text(column: str | int | None) -> str | None:
    return None if column is None else str(column)
