"""Turning labels as written into a model's class numbers."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from epsball.core.stats import chance_of_at_least
from epsball.data.class_lists import WORDNET_ID, without_id
from epsball.data.dataset import Dataset, Label
from epsball.runtime.messages import EpsballError, note, option, require, some_of

_SAMPLE = 32


@dataclass(frozen=True)
class ModelClasses:
    """What a model can say about its classes."""

    count: int
    names: Sequence[str] | None
    predict: Callable[[Sequence[int]], Tensor]
    """Its predictions for rows of the data."""


@dataclass(frozen=True)
class Numbering:
    """What labelled data's labels mean to one model."""

    data: Dataset
    model: ModelClasses

    @property
    def names(self) -> Sequence[str] | None:
        """One for each of the model's classes: its own, or else the data's."""
        known = self.model.names or self._known
        padded = [*map(without_id, known), *map(str, range(len(known), self.model.count))]
        return padded[: self.model.count] if known else None

    def labels(self) -> Tensor:
        return self._numbers(self.data.labels or (), "label")

    def targets(self) -> Tensor:
        require(self.data.targets is not None, "The data has no column of target classes.")
        return self._numbers(self.data.targets or (), "target")

    @cached_property
    def _are_numbers(self) -> bool:
        written = self.data.labels or ()
        named = [row for row, label in enumerate(written) if not isinstance(label, int)]
        if 0 < len(named) < len(written):
            row = named[0]
            raise EpsballError(f"The labels mix numbers and names: {self.data.names[row]!r} has {written[row]!r}.")
        return not named

    @cached_property
    def _known(self) -> Sequence[str]:
        return (
            (self.model.names or self.data.class_names or ())
            if self._are_numbers
            else _known_names(self.data, self.model)
        )

    @cached_property
    def _first_class(self) -> int:
        return _base(self.data, self.model) if self._are_numbers else self.data.label_base or 0

    def _numbers(self, column: Sequence[Label], what: str) -> Tensor:
        written = set(column)
        base = self._first_class
        meaning: dict[Label, int] = {one: one - base for one in written if isinstance(one, int)}
        meaning |= _by_own_names(self.data, self.model) if self._are_numbers else {}
        meaning |= _by_name(sorted(one for one in written if isinstance(one, str)), self._known)
        for row in self.data.rows:
            if not 0 <= meaning[column[row]] < self.model.count:
                raise EpsballError(
                    f"Image {self.data.names[row]!r} has the {what} {column[row]!r}, but the model's classes are 0 to "
                    f"{self.model.count - 1}. If labels count from 1, give {option('label_base', 1)}."
                )
        return torch.tensor([meaning[column[row]] for row in self.data.rows], dtype=torch.long)


def usable_targets(numbering: Numbering) -> Tensor | None:
    """A column called "target" may hold anything, which matters only to an attack that aims at it."""
    with suppress(EpsballError):
        return numbering.targets()
    return None


def own_classes(data: Dataset) -> list[str]:
    """The classes of data whose labels are names, in the order that training gives them."""
    return list(data.class_names or sorted(map(str, data.every_label())))


def are_all_among(names: Collection[str], known: Sequence[str]) -> bool:
    return all(_matches(names, known).values())


def _base(data: Dataset, model: ModelClasses) -> int:
    """If the labels leave it open, scores a sample both ways and takes a clear winner."""
    if (known := data.known_base()) is not None:
        return known
    if max(map(int, data.every_label())) == model.count:
        note(f"The labels count from 1: they reach {model.count}, which is the number of the model's classes.")
        return 1
    written = data.labels or ()
    rows = replace(data, rows=range(len(written))).subset(limit=_SAMPLE).rows
    offsets = torch.tensor([written[row] for row in rows]) - model.predict(rows).cpu()
    hits = [int((offsets == base).sum()) for base in (0, 1)]
    base = int(hits[1] > hits[0])
    scores = (
        f"the model gets {hits[0]} of {len(rows)} sample images right counting from 0, and {hits[1]} counting from 1"
    )
    clear = hits[base] > 3 * hits[1 - base] and chance_of_at_least(hits[base], len(rows), 1 / model.count) <= 0.01
    require(clear, f"It is not clear what the labels count from: {scores}. Give {option('label_base')} 0 or 1.")
    note(f"The labels count from {base}: {scores}.")
    return base


def _by_own_names(data: Dataset, model: ModelClasses) -> dict[Label, int]:
    """Data and model may list the same class names in different orders."""
    ours = [_plain(name) for name in data.class_names or ()]
    matches = _matches(data.class_names or (), model.names or ())
    in_order = ours == [_plain(name) for name in model.names or ()][: len(ours)]
    if in_order or any(len(numbers) != 1 for numbers in matches.values()):
        return {}
    note("The data's classes are matched to the model's by name.")
    return {number: matches[name][0] for number, name in enumerate(data.class_names or ())}


def _known_names(data: Dataset, model: ModelClasses) -> Sequence[str]:
    """The names among which the data's are looked up, in the order of the model's classes."""
    names = set(map(str, data.labels or ()))
    if all(map(WORDNET_ID.fullmatch, names)) and not are_all_among(names, model.names or ()):
        from timm.data import ImageNetInfo, infer_imagenet_subset

        if subset := infer_imagenet_subset({"num_classes": model.count}):
            return list(ImageNetInfo(subset).label_names())
    if model.names:
        return model.names
    known = own_classes(data)
    if len(known) < model.count:
        known = sorted({*known, *(target for target in data.targets or () if isinstance(target, str))})
    class_names = option("class_names", flag="classes")
    require(
        len(known) == model.count,
        f"The data names {len(known)} classes ({some_of(known, 3)}), and the model has {model.count} without "
        f"names. Give the model's classes in order with {class_names}.",
    )
    order = "sorted order" if known == sorted(known) else "the data's own order"
    note(f"The model has no class names, so the data's are numbered in {order}. {class_names} gives another.")
    return known


def _by_name(names: list[str], known: Sequence[str]) -> dict[Label, int]:
    matches = _matches(names, known) if names else {}
    unclear = {
        "none": [name for name in names if not matches[name]],
        "several": [name for name in names if len(matches[name]) > 1],
    }
    problems = [f"{some_of(found)} match {how} of the model's classes" for how, found in unclear.items() if found]
    require(not problems, f"The class names {', and '.join(problems)}. Rename them, or use class numbers.")
    return {name: numbers[0] for name, numbers in matches.items()}


def _matches(names: Collection[str], known: Sequence[str]) -> dict[str, list[int]]:
    """For each name, the classes that are called that, or else those that have it among their synonyms."""
    whole = defaultdict(list)
    synonyms = defaultdict(list)
    for number, description in enumerate(known):
        whole[_plain(without_id(description))].append(number)
        for synonym in set(map(_plain, description.split(","))):
            synonyms[synonym].append(number)
    return {name: whole.get(_plain(name)) or synonyms.get(_plain(name), []) for name in names}


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name).replace("\u2019", "'")).strip().casefold()
