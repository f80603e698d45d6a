"""How a folder's splits, classes and label files fit together."""

import os
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

from epsball.data.class_lists import WORDNET_ID
from epsball.data.dataset import Dataset
from epsball.data.formats import folders
from epsball.data.formats.parquet import from_parquet_folder
from epsball.data.splits import (
    UNSPLIT,
    Request,
    Splits,
    choose,
    choose_if_any,
    kind_of,
    names_no_class,
    no_such_split,
    split_folders,
    split_name,
)
from epsball.data.tables.discovery import find_label_files, find_label_files_above, warn_of_files_per_image
from epsball.data.tables.label_files import LabelFiles
from epsball.data.tables.listings import divided
from epsball.runtime.messages import EpsballError

_NO_CLASS = ("unknown", "unlabeled", "unlabelled")


def open_folder(folder: Path, table: Path | None, request: Request) -> Dataset:
    if table is not None:
        files = LabelFiles(folder, request, chosen=True).read([table])
        return choose(files.splits(_split_folders(folder)), request)
    data = _open(folder, request)
    if data.labels is not None or not request.reads_label_files:
        return data
    if request.split is None and (labelled := _labelled_from_above(folder, request)):
        return labelled
    warn_of_files_per_image(data.files)
    return data


def listed_image(path: Path, table: Path, request: Request) -> Dataset:
    for opener in LabelFiles(path.parent, request, chosen=True).read([table]).splits([]).values():
        if (data := opener()) and path.name in data.names:
            return replace(data, rows=[data.names.index(path.name)])
    raise EpsballError(f"{table} does not list {path.name}.")


def _open(folder: Path, request: Request) -> Dataset:
    if packed := from_parquet_folder(folder, request):
        return packed
    files = LabelFiles(folder, request).read(find_label_files(folder) if request.reads_label_files else [])
    splits = _all_splits(folder, files, request)
    if files.split_lists and set(splits) <= {UNSPLIT}:
        whole = choose_if_any(splits, Request()) or _without_table(folder, request.without_split())
        assert whole is not None
        splits = divided(whole, files.split_lists, folder, request) or splits
    data = choose_if_any(splits, request) or _without_table(folder, request)
    files.report_unused(data)
    if data is None:
        raise no_such_split(request, splits)
    return data


def _all_splits(folder: Path, files: LabelFiles, request: Request) -> Splits:
    """A split's folder is labelled by a file beside it, or else by what it holds."""
    places = _split_folders(folder)
    listed = files.splits(places)

    def open_split(place: Path) -> Dataset:
        name = split_name(place.name)
        opener = listed.get(name) or listed.get(kind_of(name) or name)
        data = opener() if opener else None
        if data is None or data.labels is None:
            data = _open(place, request.without_split())
            files.report_unused(data, kind_of(name) or name)
        return data

    asked_for = [entry for entry in folders.subfolders(folder) if entry.name.lower() == (request.split or "").lower()]
    own = {split_name(place.name): partial(open_split, place) for place in (*places, *asked_for)}
    covered = {kind_of(name) for name in own}
    return {**{name: opener for name, opener in listed.items() if name not in covered}, **own}


def _split_folders(folder: Path) -> list[Path]:
    entries = folders.subfolders(folder)
    if not any(kind_of(entry.name) for entry in entries):
        return []
    return [folder / name for name in split_folders([entry.name for entry in entries if folders.holds_images(entry)])]


def _without_table(folder: Path, request: Request) -> Dataset | None:
    """What a wrapping folder holds, or else class folders or loose images. None if they lack the split."""
    if (inner := _wrapped(folder)) is None:
        return folders.from_folder(folder) if request.split is None else None
    data = _open(inner, request)
    if data.labels is not None or request.split is not None:
        return data
    is_class = not _is_plain_wrapper(inner) and folders.has_loose_images(inner)
    return folders.from_folder(folder) if is_class else folders.from_files(folder, folders.image_names(folder))


def _wrapped(folder: Path) -> Path | None:
    """The one folder inside, unless it is a class. Archives unpack to such as seg_train/seg_train and Images/00001."""
    inside = list(islice(filter(folders.holds_images, folders.subfolders(folder)), 2))
    if len(inside) != 1 or folders.has_loose_images(folder):
        return None
    inner = inside[0]
    if _is_plain_wrapper(inner):
        return inner
    is_class = inner.name.isdecimal() or WORDNET_ID.fullmatch(inner.name)
    return inner if not is_class and (find_label_files(inner) or not folders.has_loose_images(inner)) else None


def _is_plain_wrapper(inner: Path) -> bool:
    return names_no_class(inner.name) or inner.name.lower() in (inner.parent.name.lower(), *_NO_CLASS)


def _labelled_from_above(folder: Path, request: Request) -> Dataset | None:
    """The labels of a folder such as images/ or val/ usually lie beside it."""
    folder = Path(os.path.abspath(folder))  # noqa: PTH100
    kind = kind_of(folder.name)
    if not kind and not names_no_class(folder.name):
        return None
    paths = find_label_files_above(folder)
    # A table for all the splits is matched with all of them, since each may have its own 1.png.
    neighbours = _split_folders(folder.parent) if kind and paths else []
    files = LabelFiles(folder.parent, request, scope=sorted({folder, *neighbours})).read(paths)
    splits = files.splits([folder])
    if kind:
        splits = {name: opener for name, opener in splits.items() if kind_of(name) == kind or name == UNSPLIT}
    data = choose_if_any(splits, request)
    if data and data.labels is not None and all(path.is_relative_to(folder) for path in data.files):
        return replace(data, path=folder)
    files.report_unused(None, kind)
    return None
