"""A data set as found on disk, before any model has said what its labels mean."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, zip_longest
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from epsball.data.sources import Source, Tensors
from epsball.framing import Framing
from epsball.messages import require

Label = int | str


@dataclass(frozen=True)
class Dataset:
    """Images that are read on demand, with their labels as written.

    `names`, `labels` and `targets` cover the whole source, and `rows` are the ones in use. A row's number is the
    image's id, which keys its random draws.
    """

    source: Source
    names: Sequence[str]
    rows: Sequence[int]
    labels: Sequence[Label] | None = None
    targets: Sequence[Label] | None = None
    label_base: int | None = 0
    """What numeric labels count from. None means that a model must settle it."""
    class_names: Sequence[str] | None = None
    """The data's own names for classes 0, 1, ..."""
    path: Path | None = None
    test: Callable[[], "Dataset"] | None = None
    """Opens the test split that lies beside a training split."""

    def __len__(self) -> int:
        return len(self.rows)

    def subset(self, skip: int = 0, limit: int | None = None) -> "Dataset":
        require(skip >= 0 and (limit is None or limit > 0), "--skip must be at least 0, and --limit at least 1.")
        require(skip == 0 or skip < len(self), f"Skipping {skip} images leaves none of the {len(self)}.")
        if self.path is None or self.labels is None or (skip, limit) == (0, None):
            return replace(self, rows=self.rows[skip:][:limit])
        runs = [list(run) for _, run in groupby(self.rows, self.labels.__getitem__)]
        if len(runs) > len({self.labels[run[0]] for run in runs}):
            return replace(self, rows=self.rows[skip:][:limit])
        # The files are sorted by class, so their first rows would all be of one. Take from each class in turn.
        in_turn = [row for turn in zip_longest(*runs) for row in turn if row is not None]
        return replace(self, rows=sorted(in_turn[skip:][:limit]))

    def tensors(self, model: Any = None) -> tuple[Tensor, Tensor | None]:
        """All the images as floats in [0, 1], framed for a model from `epsball.load`, and their numeric labels."""
        images = self.source.read(self.rows, getattr(model, "framing", Framing()))
        images = images / 255 if images.dtype == torch.uint8 else images
        if self.labels is None:
            return images, None
        labels = [self.labels[row] for row in self.rows]
        require(all(isinstance(label, int) for label in labels), "These labels are names. Pass the data set itself.")
        require(self.label_base is not None, "These labels may count from 0 or from 1. Give label_base.")
        return images, torch.tensor(labels) - (self.label_base or 0)


def numbered(count: int) -> list[str]:
    """Names for images that have none, which sort in their own order."""
    width = len(str(count))
    return [f"{row:0{width}d}" for row in range(count)]


def from_tensors(images: Any) -> Dataset:
    source = Tensors(images)
    rows = range(len(source.images))
    return Dataset(source, [str(row) for row in rows], rows)


def whole_numbers(values: Any, count: int, what: str) -> list[int]:
    """One class per image, from a tensor, array or list."""
    try:
        numbers = torch.as_tensor(values).detach().cpu()
    except (TypeError, ValueError, RuntimeError):
        numbers = torch.tensor(torch.nan)
    require(bool((numbers == numbers.long()).all()), f"The {what} must be whole class numbers.")
    require(
        numbers.numel() == count and numbers.squeeze().ndim <= 1,
        f"There are {count} images, but the {what} have shape {tuple(numbers.shape)}. Give one class number per image.",
    )
    return list(numbers.long().flatten().tolist())
