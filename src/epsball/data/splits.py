"""Choosing among a data set's training, validation and test parts."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TypeVar

from epsball.messages import note, unknown

T = TypeVar("T")

SPLITS = ("test", "validation", "valid", "val", "train")


def by_split(files: Sequence[Path], wanted: str | None, by_folder: bool = False) -> dict[str, list[Path]]:
    """Files by the split that their name or folder mentions, or with `by_folder`, that their top folder is."""
    splits: dict[str, list[Path]] = {}
    for path in files:
        words = (
            [path.parts[0].lower()] if by_folder else [*re.split(r"[\W_]", path.stem.lower()), path.parent.name.lower()]
        )
        splits.setdefault(next((word for word in words if word in (*SPLITS, wanted)), "other"), []).append(path)
    return splits


def is_split(names: Collection[str]) -> bool:
    """Whether folders are splits and not classes. A single "train" among others is the kind that runs on rails."""
    known = sum(name in SPLITS for name in names)
    return known >= 2 or known == len(names) > 0


def choose_split(splits: dict[str, T], wanted: str | None, preferred: str) -> T:
    if wanted is None:
        wanted = next(name for name in (preferred, *SPLITS, "other") if name in splits)
        if len(splits) > 1:
            note(f"Using the {wanted} split. Choose another with --split.")
    if (wanted := wanted.lower()) not in splits:
        raise unknown("split", wanted, splits)
    return splits[wanted]
