"""Single images, folders of images, and folders of class folders."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from epsball.data.dataset import Dataset, Label
from epsball.data.decoding import SUFFIXES
from epsball.data.sources import Files
from epsball.files import RESULT_MARKER
from epsball.messages import require, some_of


def is_clutter(name: str) -> bool:
    return name.startswith((".", "~$")) or name == "__MACOSX"


def subfolders(folder: Path) -> list[Path]:
    """Those that may hold data."""
    entries = (entry for entry in sorted(folder.glob("*")) if entry.is_dir() and not is_clutter(entry.name))
    return [entry for entry in entries if not (entry / RESULT_MARKER).exists()]


def image_names(folder: Path) -> list[str]:
    """Every image below a folder, as sorted relative paths with forward slashes."""
    names = []
    above: dict[str, set[str]] = {}
    for parent, folders, files in os.walk(folder, followlinks=True):
        outer, real = above.get(os.path.dirname(parent), set()), os.path.realpath(parent)  # noqa: PTH120
        above[parent] = {*outer, real}
        if (RESULT_MARKER in files and Path(parent) != folder) or real in outer:  # a link may lead back up
            folders.clear()
            continue
        folders[:] = [name for name in folders if not is_clutter(name)]
        prefix = "" if Path(parent) == folder else f"{Path(parent).relative_to(folder).as_posix()}/"
        names += [prefix + name for name in files if not is_clutter(name) and Path(name).suffix.lower() in SUFFIXES]
    return sorted(names)


def from_files(folder: Path, names: Sequence[str], labels: Sequence[Label] | None = None) -> Dataset:
    shown = [os.fsencode(name).decode(errors="backslashreplace") for name in names]  # a name need not be UTF-8
    return Dataset(Files([folder / name for name in names]), shown, range(len(names)), labels, path=folder)


def from_folder(folder: Path) -> Dataset:
    names = image_names(folder)
    require(bool(names), f"There are no images in {folder}.")
    loose = [name for name in names if "/" not in name]
    classes = [name.partition("/")[0] for name in names]
    if len(loose) == len(names) or set(classes) == {"images"}:
        return from_files(folder, names)
    require(
        not loose,
        f"{folder} holds both class folders and loose images, such as {some_of(loose, 2)}. Move those into a class "
        "folder, or give --labels.",
    )
    if all(name.isdecimal() for name in classes):
        return from_files(folder, names, [int(name) for name in classes])
    return replace(from_files(folder, names, classes), other_labels=lambda: training_classes(folder))


def training_classes(folder: Path) -> list[str]:
    """Class names in the order that training on folders gives them. A test split may lack some of its neighbour's."""
    own, trained = (
        [entry.name for entry in subfolders(place)] for place in (folder, folder.resolve().parent / "train")
    )
    return trained if set(own) <= set(trained) else own
