"""`dataset`: every way of naming data."""

import os
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from epsball.data.dataset import Dataset, from_tensors, whole_numbers
from epsball.data.decoding import SUFFIXES
from epsball.data.formats.arrays import from_array_folder, from_npy, from_npz
from epsball.data.formats.folders import LABEL_FOLDERS, from_files, holds_images
from epsball.data.formats.layouts import listed_image, open_folder
from epsball.data.formats.parquet import from_parquet_files, holds_pictures
from epsball.data.formats.remote import from_archive, from_remote, is_remote
from epsball.data.formats.streams import from_stream, is_stream
from epsball.data.request import Request
from epsball.data.tables import cells
from epsball.runtime.messages import require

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
    require(label_base in (None, 0, 1), f"--label-base is 0 or 1, not {label_base}.")
    table = Path(labels).expanduser() if isinstance(labels, str | PathLike) else None
    is_given = labels is not None and table is None
    declined = table is not None and str(table).lower() == NO_TABLE
    table = None if declined else table
    columns = [None if name is None else str(name) for name in (image_column, label_column, split_column)]
    request = Request(split, training, columns[0], columns[1], columns[2], not declined)
    if isinstance(images, str | PathLike) and not is_remote(images):
        data = _from_path(Path(images).expanduser(), table, request)
    elif isinstance(images, str):
        require(table is None, f"There is no file or folder at {images}.")
        data = from_remote(images, request)
    else:
        require(table is None, "A label table names image files. Give tensors one class number per image.")
        if not is_given and is_stream(images) and not _is_paths(images):
            return replace(from_stream(images, skip, limit), label_base=label_base or 0)
        data = _from_memory(images)
    if is_given:
        given = dict(zip(data.rows, whole_numbers(labels, len(data), "labels"), strict=True))
        numbers = [given.get(row, 0) for row in range(len(data.names))]
        data = replace(data, labels=numbers, label_base=0, other_labels=tuple)
    require(
        data.labels is not None or label_column is None or split is not None,
        f"No table beside the images has the column {label_column!r}. Give the table with --labels.",
    )
    if label_base is not None:
        data = _counting_from(data, label_base)
    return data.subset(skip, limit)


def _counting_from(data: Dataset, base: int) -> Dataset:
    def test() -> Dataset | None:
        tested = data.test() if data.test else None
        return None if tested is None else replace(tested, label_base=base)

    return replace(data, label_base=base, test=data.test and test)


def _is_paths(images: Any) -> bool:
    return isinstance(images, list | tuple) and bool(images) and all(isinstance(one, str | PathLike) for one in images)


def _from_memory(images: Any) -> Dataset:
    if isinstance(images, Dataset):
        return images
    if _is_paths(images):
        paths = [Path(one).expanduser().absolute() for one in images]
        folder = Path(os.path.commonpath([path.parent for path in paths]))
        return from_files(folder, [path.relative_to(folder).as_posix() for path in paths])
    return from_stream(images) if is_stream(images) else from_tensors(images)


def _from_path(path: Path, table: Path | None, request: Request) -> Dataset:
    require(os.path.exists(path), f"There is no file or folder at {path}.")
    if table is None and (official := from_archive(path, request)) is not None:
        return official
    if path.is_dir():
        arrays = from_array_folder(path, request) if table is None and not holds_images(path) else None
        return open_folder(path, table, request) if arrays is None else arrays
    suffix = path.suffix.lower()
    if suffix == ".npy":
        return from_npy(path, table, request)
    if suffix in cells.SUFFIXES and not (suffix == ".parquet" and holds_pictures(path)):
        apart = path.parent.name.lower() in LABEL_FOLDERS and not holds_images(path.parent)
        return open_folder(path.parent.parent if apart else path.parent, path, request)
    require(table is None or suffix in SUFFIXES, f"A label table names image files, and {path} is none.")
    if suffix == ".npz":
        return from_npz(path, request)
    if suffix == ".parquet":
        return from_parquet_files([path], request)
    return from_files(path.parent, [path.name]) if table is None else listed_image(path, table, request)
