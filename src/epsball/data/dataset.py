"""A data set as found on disk, before any model has said what its labels mean."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from epsball.core.preprocessing import Preprocessing
from epsball.data.sampling import sample
from epsball.data.sources import Files, Source, Tensors, checked_images, unreadable
from epsball.runtime.messages import EpsballError, option, require, some_of

Label = int | str

_MOST_NAMED = 30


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
    test: Callable[[], "Dataset | None"] | None = None
    """Opens the labelled test split that lies beside a training split, if there is one."""
    other_labels: Callable[[], Collection[Label]] | None = None
    """Those of the data's other splits, which may have classes that this one lacks."""

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def files(self) -> list[Path]:
        """Those of the rows in use, if each image has its own."""
        return [self.source.paths[row] for row in self.rows] if isinstance(self.source, Files) else []

    def subset(self, skip: int = 0, limit: int | None = None) -> "Dataset":
        """A range of the images in which each class has its share of the whole."""
        check_range(skip, limit, len(self))
        if self.labels is None or (skip, limit) == (0, None):
            return replace(self, rows=self.rows[skip:][:limit])
        return replace(self, rows=sample(self.rows, [self.labels[row] for row in self.rows], skip, limit))

    def beside(self, training: "Dataset") -> "Dataset":
        """As the test data of a training set, whose classes it shares."""
        base = training.label_base if self.label_base is None else self.label_base
        return replace(self, label_base=base, other_labels=training.every_label)

    def every_label(self) -> set[Label]:
        """Of all the splits."""
        own = set(self.labels or ())
        kinds = {type(label) for label in own}
        return own | {label for label in (self.other_labels or tuple)() if type(label) in kinds}

    def known_base(self) -> int | None:
        """What numeric labels count from, if that is clear without a model."""
        return 0 if self.label_base is None and 0 in self.every_label() else self.label_base

    def read(self, rows: Sequence[int], preprocessing: Preprocessing) -> Tensor:
        """The pixels of these rows. One unreadable image leads to an error that names all of them."""
        try:
            return self.source.read(rows, preprocessing)
        except EpsballError as error:
            failed = unreadable(self.source, rows, preprocessing)
            if failed:
                failed += unreadable(self.source, sorted(set(self.rows).difference(rows)), preprocessing)
            if len(failed) < 2:
                raise
            raise many_unreadable([self.names[row] for row in sorted(failed)], error) from error

    def tensors(self, model: Any = None) -> tuple[Tensor, Tensor | None]:
        """All the images as floats in [0, 1], sized for a model from `epsball.load`, and their numeric labels."""
        images = self.read(self.rows, getattr(model, "preprocessing", Preprocessing()))
        images = images / 255 if images.dtype == torch.uint8 else images
        if self.labels is None:
            return images, None
        labels = [self.labels[row] for row in self.rows]
        require(all(isinstance(label, int) for label in labels), "These labels are names. Pass the data set itself.")
        base = self.known_base()
        require(base is not None, f"These labels may count from 0 or from 1. Give {option('label_base')}.")
        return images, torch.tensor(labels) - (base or 0)


def check_range(skip: int, limit: int | None, count: int | None) -> None:
    require(
        skip >= 0 and (limit is None or limit > 0),
        f"{option('skip')} must be at least 0, and {option('limit')} at least 1.",
    )
    require(skip == 0 or count is None or skip < count, f"Skipping {skip} images leaves none of the {count}.")


def many_unreadable(names: Sequence[str], example: object) -> EpsballError:
    return EpsballError(f"{len(names)} images cannot be read: {some_of(names, _MOST_NAMED)}.\n{example}")


def numbered(count: int) -> list[str]:
    """Names for images that have none, which sort in their own order."""
    width = len(str(count))
    return [f"{row:0{width}d}" for row in range(count)]


def from_tensors(images: Any) -> Dataset:
    source = Tensors(checked_images(images))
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
