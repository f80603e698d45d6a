"""`dataset`: every way of naming data."""

import os
from collections.abc import Callable
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from epsball.data.arrays import from_npz
from epsball.data.dataset import Dataset, from_tensors, whole_numbers
from epsball.data.decoding import SUFFIXES
from epsball.data.folders import from_files, from_folder, subfolders
from epsball.data.parquet import from_parquet, parquet_files
from epsball.data.remote import from_archive, from_remote, is_remote
from epsball.data.splits import SPLITS, by_split, choose_split, is_split
from epsball.data.streams import from_stream, is_stream
from epsball.data.tables import find_table, from_table
from epsball.messages import require


def dataset(
    images: Any,
    labels: Any = None,
    *,
    label_base: int | None = None,
    split: str | None = None,
    skip: int = 0,
    limit: int | None = None,
    training: bool = False,
) -> Dataset:
    """Images and labels for any call, read from disk as they are needed.

    `images` is a tensor, a torch Dataset or DataLoader, a list of pictures or paths, an image file, a folder of images
    or of class folders, a folder with a label table, Parquet, .npz, a Hub data set, or "cifar10", "cifar100" or
    "mnist". `labels` is a table's path or one class number per image. `label_base` says whether numbers count from
    0 or 1; for a table, the model settles that by default. `split` picks among Parquet files or sub-folders;
    the default is the test split, or with `training`, the training split.
    """
    require(label_base in (None, 0, 1), f"--label-base is 0 or 1, not {label_base}.")
    table = Path(labels).expanduser() if isinstance(labels, str | PathLike) else None
    preferred = "train" if training else "test"
    if isinstance(images, str | PathLike) and not is_remote(images):
        data = _from_path(Path(images).expanduser(), table, split, preferred)
    elif isinstance(images, str):
        require(table is None, f"There is no file or folder at {images}.")
        data = from_remote(images, split, preferred)
    else:
        require(table is None, "A label table names image files. Give tensors one class number per image.")
        if labels is None and is_stream(images) and not _is_paths(images):
            return replace(from_stream(images, skip, limit), label_base=label_base or 0)
        data = _from_memory(images)
    if labels is not None and table is None:
        given = dict(zip(data.rows, whole_numbers(labels, len(data), "labels"), strict=True))
        data = replace(data, labels=[given.get(row, 0) for row in range(len(data.names))], label_base=0)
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


def _from_path(path: Path, table: Path | None, split: str | None, preferred: str) -> Dataset:
    require(os.path.exists(path), f"There is no file or folder at {path}.")
    if table is None and (official := from_archive(path, split, preferred)) is not None:
        return official
    if path.is_file():
        if path.suffix.lower() in (".csv", ".tsv"):
            return _from_path(path.parent, path, split, preferred)
        require(
            table is None or path.suffix.lower() in SUFFIXES, f"A label table names image files, and {path} is none."
        )
        if path.suffix.lower() == ".npz":
            return from_npz(path, split, preferred)
        if path.suffix.lower() == ".parquet":
            return from_parquet([path])
        return from_files(path.parent, [path.name]) if table is None else _listed_image(path, table)
    if table is None and (files := parquet_files(path)):
        return _from_split(by_split(files, split), split, preferred, from_parquet)
    if table := table or find_table(path):
        data = from_table(table, path)
        parts = by_split([Path(name) for name in data.names], split, by_folder=True)
        if split is None and not is_split(parts):
            return data
        rows = {Path(name): row for row, name in enumerate(data.names)}
        return _from_split(parts, split, preferred, lambda names: replace(data, rows=[rows[name] for name in names]))
    folders = {entry.name.lower(): [entry] for entry in subfolders(path)}
    if split is not None or is_split(folders):
        return _from_split(folders, split, preferred, lambda found: _from_path(found[0], None, None, preferred))
    return from_folder(path)


def _listed_image(path: Path, table: Path) -> Dataset:
    data = from_table(table, path.parent)
    require(path.name in data.names, f"{table} does not list {path.name}.")
    return replace(data, rows=[data.names.index(path.name)])


def _from_split(
    splits: dict[str, list[Path]], wanted: str | None, preferred: str, open_: Callable[[list[Path]], Dataset]
) -> Dataset:
    chosen = choose_split(splits, wanted, preferred)
    others = [splits[name] for name in SPLITS if name in splits and name != "train" and splits[name] is not chosen]
    return replace(open_(chosen), test=(lambda: open_(others[0])) if others else None)
