"""Single images, folders of images, and folders of class folders."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from epsball.data.dataset import Dataset, Label
from epsball.data.decoding import SUFFIXES
from epsball.data.sources import Files
from epsball.data.splits import kind_of, names_no_class
from epsball.runtime.files import RESULT_MARKER
from epsball.runtime.messages import option, require, some_of

LABEL_FOLDERS = ("annotations", "labels", "lists", "meta", "metadata", "splits")


def is_clutter(name: str) -> bool:
    return name.startswith((".", "~$")) or name == "__MACOSX"


def is_file_name(text: str) -> bool:
    """Of an image."""
    return "." in text and f".{text.rpartition('.')[2].lower()}" in SUFFIXES


def entries_of(folder: Path, pattern: str = "*") -> list[Path]:
    return sorted(entry for entry in folder.glob(pattern) if not is_clutter(entry.name))


def subfolders(folder: Path) -> list[Path]:
    """Those that may hold data."""
    try:
        with os.scandir(folder) as found:
            entries = sorted(folder / entry.name for entry in found if entry.is_dir() and not is_clutter(entry.name))
    except OSError:
        return []
    return [entry for entry in entries if not os.path.exists(entry / RESULT_MARKER)]


def image_names(folder: Path) -> list[str]:
    """Every image below a folder, as sorted relative paths with forward slashes."""
    return sorted(_walk(folder))


def holds_images(folder: Path) -> bool:
    return next(_walk(folder), None) is not None


def has_loose_images(folder: Path) -> bool:
    """Whether it has images outside its sub-folders. They are walked first."""
    return "/" not in next(_walk(folder), "/")


def _walk(folder: Path) -> Iterator[str]:
    above: dict[str, set[str]] = {}
    for parent, folders, files in os.walk(folder, followlinks=True):
        outer = above.get(os.path.dirname(parent), set())  # noqa: PTH120
        real = os.path.realpath(parent)
        above[parent] = {*outer, real}
        if (RESULT_MARKER in files and Path(parent) != folder) or real in outer:  # a link may lead back up
            folders.clear()
            continue
        folders[:] = [name for name in folders if not is_clutter(name)]
        prefix = "" if Path(parent) == folder else f"{Path(parent).relative_to(folder).as_posix()}/"
        yield from (prefix + name for name in files if not is_clutter(name) and is_file_name(name))


def from_files(folder: Path, names: Sequence[str], labels: Sequence[Label] | None = None) -> Dataset:
    shown = [os.fsencode(name).decode(errors="backslashreplace") for name in names]  # a name need not be UTF-8
    return Dataset(Files([folder / name for name in names]), shown, range(len(names)), labels, path=folder)


def from_folder(folder: Path) -> Dataset:
    names = image_names(folder)
    require(bool(names), f"There are no images in {folder}.")
    loose = [name for name in names if "/" not in name]
    classes = [name.partition("/")[0] for name in names]
    if len(loose) == len(names):
        return from_files(folder, names)
    require(
        not loose,
        f"{folder} holds both class folders and loose images, such as {some_of(loose, 2)}. Move those into a class "
        f"folder, or give {option('labels')}.",
    )
    if all(name.isdecimal() for name in classes):
        return from_files(folder, names, [int(name) for name in classes])
    return replace(from_files(folder, names, classes), other_labels=lambda: _training_classes(folder))


def _training_classes(folder: Path) -> list[str]:
    """A test split may lack some of its neighbour's classes."""
    own = [entry.name for entry in subfolders(folder) if entry.name.lower() not in LABEL_FOLDERS or holds_images(entry)]
    split = folder.resolve()
    while (names_no_class(split.name) and not kind_of(split.name)) or (split.name and split.name == split.parent.name):
        split = split.parent
    for place in (entry for entry in subfolders(split.parent) if kind_of(entry.name) == "train"):
        for inner in (place, *subfolders(place)[:1]):  # the classes may be one level down
            if set(own) <= set(trained := [entry.name for entry in subfolders(inner)]):
                return trained
    return own
