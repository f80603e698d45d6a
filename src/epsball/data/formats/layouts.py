"""How a folder's splits, classes and label files fit together."""

import os
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

from epsball.data.class_lists import WORDNET_ID
from epsball.data.dataset import Dataset
from epsball.data.formats.folders import from_files, from_folder, holds_images, image_names, loose_images, subfolders
from epsball.data.formats.parquet import from_parquet_folder
from epsball.data.request import Request
from epsball.data.sources import Files
from epsball.data.splits import (
    UNSPLIT,
    Opener,
    choose,
    choose_if_any,
    kind_of,
    names_no_class,
    no_such_split,
    split_folders,
    split_name,
)
from epsball.data.tables.label_files import LabelFiles, find_label_files, find_label_files_above
from epsball.runtime.messages import EpsballError

_NO_CLASS = ("unknown", "unlabeled", "unlabelled")


def open_folder(folder: Path, table: Path | None, request: Request) -> Dataset:
    if table is not None:
        return choose(_listed_splits(LabelFiles(folder, [table], request, chosen=True), _splits(folder)), request)
    data = _open(folder, request)
    labelled = None if data.labels is not None or request.split else _labelled_from_above(folder, request)
    return data if labelled is None else labelled


def listed_image(path: Path, table: Path, request: Request) -> Dataset:
    for opener in _listed_splits(LabelFiles(path.parent, [table], request, chosen=True), []).values():
        if (data := opener()) is not None and path.name in data.names:
            return replace(data, rows=[data.names.index(path.name)])
    raise EpsballError(f"{table} does not list {path.name}.")


def _open(folder: Path, request: Request) -> Dataset:
    if (packed := from_parquet_folder(folder, request)) is not None:
        return packed
    files = LabelFiles(folder, find_label_files(folder) if request.reads_label_files else [], request)
    openers = _all_splits(folder, files, request)
    data = choose_if_any(openers, request)
    if data is None and (inner := _wrapped(folder)) is not None:
        data = _open(inner, request)
        if data.labels is None and request.split is None:
            is_class = not _is_plain_wrapper(inner) and loose_images(inner)
            data = from_folder(folder) if is_class else from_files(folder, image_names(folder))
    if data is None and request.split is None:
        data = from_folder(folder)
    files.account_for(data)
    if data is None:
        raise no_such_split(request, openers)
    return data


def _all_splits(folder: Path, files: LabelFiles, request: Request) -> dict[str, Opener]:
    """A split's folder is labelled by a file beside it, or else by what it holds."""
    places = _splits(folder)
    listed = _listed_splits(files, places)
    asked = [entry for entry in subfolders(folder) if entry.name.lower() == (request.split or "").lower()]
    own: dict[str, Opener] = {}
    for place in [*places, *asked]:
        name = split_name(place.name)
        listing = listed.get(name) or listed.get(kind_of(name) or name)
        own[name] = partial(_open_split, place, listing, files, request)
    covered = {kind_of(name) for name in own}
    return {name: opener for name, opener in listed.items() if name not in covered} | own


def _listed_splits(files: LabelFiles, places: list[Path]) -> dict[str, Opener]:
    openers: dict[str, Opener] = {name: partial(replace, data) for name, data in files.shared().items()}
    for kind in sorted(files.kinds):
        own = [place for place in places if kind_of(place.name) == kind]
        shared = next((openers.pop(name) for name in list(openers) if kind_of(name) == kind), None)
        openers[kind] = partial(_listed_split, files, kind, own, shared)
    return openers


def _listed_split(files: LabelFiles, kind: str, places: list[Path], shared: Opener | None) -> Dataset | None:
    data = files.of_split(kind, places)
    return shared() if data is None and shared else data


def _open_split(place: Path, listing: Opener | None, files: LabelFiles, request: Request) -> Dataset:
    data = listing() if listing else None
    if data is None or data.labels is None:
        data = _open(place, replace(request, split=None))
        files.account_for(data, kind_of(place.name) or place.name)
    return data


def _splits(folder: Path) -> list[Path]:
    entries = subfolders(folder)
    if not any(kind_of(entry.name) for entry in entries):
        return []
    return [folder / name for name in split_folders([entry.name for entry in entries if holds_images(entry)])]


def _wrapped(folder: Path) -> Path | None:
    """The one folder inside, unless it is a class. Archives unpack to such as seg_train/seg_train and Images/00001."""
    inside = list(islice(filter(holds_images, subfolders(folder)), 2))
    if len(inside) != 1 or loose_images(folder):
        return None
    inner = inside[0]
    if _is_plain_wrapper(inner):
        return inner
    is_class = inner.name.isdecimal() or WORDNET_ID.fullmatch(inner.name)
    return inner if not is_class and (find_label_files(inner) or not loose_images(inner)) else None


def _is_plain_wrapper(inner: Path) -> bool:
    return names_no_class(inner.name) or inner.name.lower() in (inner.parent.name.lower(), *_NO_CLASS)


def _labelled_from_above(folder: Path, request: Request) -> Dataset | None:
    """The labels of a folder such as images/ or val/ usually lie beside it."""
    folder = Path(os.path.abspath(folder))  # noqa: PTH100
    kind = kind_of(folder.name)
    if not request.reads_label_files or not (kind or names_no_class(folder.name)):
        return None
    paths = find_label_files_above(folder)
    # A table for all the splits is matched with all of them, since each may have its own 1.png.
    neighbours = {folder, *(_splits(folder.parent) if kind and paths else ())}
    files = LabelFiles(folder.parent, paths, request, scope=sorted(neighbours))
    openers = _listed_splits(files, [folder])
    if kind:
        openers = {name: opener for name, opener in openers.items() if kind_of(name) == kind or name == UNSPLIT}
    data = choose_if_any(openers, request)
    if data is None or data.labels is None or not _lies_in(data, folder):
        files.account_for(None, kind)
        return None
    return replace(data, path=folder)


def _lies_in(data: Dataset, folder: Path) -> bool:
    return isinstance(data.source, Files) and all(data.source.paths[row].is_relative_to(folder) for row in data.rows)
