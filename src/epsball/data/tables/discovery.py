"""Finding the files beside a folder's images that may hold their labels, and what their names say."""

import os
import re
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from epsball.data.formats.folders import LABEL_FOLDERS, entries_of, is_file_name, subfolders
from epsball.data.splits import kind_of
from epsball.data.tables import cells
from epsball.runtime.files import RESULT_MARKER
from epsball.runtime.messages import option, warn

SAYS_LABELS = re.compile(r"label|annot|truth|solution|metadata|(\b|_)gt(\b|_)", re.IGNORECASE)
SAYS_CLASS_LIST = re.compile(
    r"^(class(es|_?names|_?list)|label_?(map|names)|categories|words|wnids)\.\w+$|synset|idx?(2|_to_)(label|class)"
    r"|(label|class|cat).*(map|name|index)\.json$",
    re.IGNORECASE,
)
ANY_PURPOSE = (".txt", ".lst", ".json", ".mat", ".npy", ".pkl", ".h5")
"""Suffixes that do not suggest a table."""

_DOCUMENT = re.compile(r"read.?me|licen[cs]e|copying|credits|citation|changelog|requirements", re.IGNORECASE)
_ONLY_BY_NAME = ("", ".dat", ".labels", ".yaml", ".yml", *cells.FOREIGN)
_MOST_FILES = 50


def find_label_files(folder: Path) -> list[Path]:
    entries = entries_of(folder)
    image_stems = {entry.stem for entry in entries if is_file_name(entry.name)}
    for held in map(entries_of, _label_folders(folder)):
        entries += held if len(held) <= _MOST_FILES else []

    def may_hold_labels(path: Path) -> bool:
        suffix = path.suffix.lower()
        if _DOCUMENT.match(path.name) or (path.stem in image_stems and suffix in ANY_PURPOSE):
            return False
        return suffix in cells.SUFFIXES or (suffix in _ONLY_BY_NAME and bool(SAYS_LABELS.search(path.name)))

    return [entry for entry in entries if may_hold_labels(entry) and entry.is_file()]


def find_label_files_above(folder: Path) -> list[Path]:
    """The folder above may be anything, such as a home folder, so a crowded one is searched by name."""
    if os.path.exists(folder.parent / RESULT_MARKER) or not os.access(folder.parent, os.R_OK):
        return []
    paths = find_label_files(folder.parent)
    return paths if len(paths) <= _MOST_FILES else list(filter(is_named_for_labels, paths))


def is_named_for_labels(path: Path) -> bool:
    return bool(kind_of(path.stem) or SAYS_LABELS.search(path.stem)) and not SAYS_CLASS_LIST.search(path.name)


def warn_of_files_per_image(images: Sequence[Path]) -> None:
    """YOLO and Pascal VOC give images/val/a.jpg a file of its own, beside it or as labels/val/a.txt."""
    first = [image.absolute() for image in images[:_MOST_FILES]]
    for top in first[0].parents[:2] if first else ():
        places = (top, *_label_folders(top.parent))
        below = [image.relative_to(top) for image in first if image.is_relative_to(top)]
        for place, image, suffix in product(places, below, (".txt", ".xml", ".json")):
            if os.path.isfile(file := place / image.with_suffix(suffix)):
                warn(
                    f"Files that belong to one image, such as {file}, are not read. If they hold its class, write a "
                    f"CSV file with the columns 'filename,label' from them. If not, give {option('labels', 'none')}."
                )
                return


def _label_folders(folder: Path) -> list[Path]:
    return [inner for inner in subfolders(folder) if inner.name.lower() in LABEL_FOLDERS]
