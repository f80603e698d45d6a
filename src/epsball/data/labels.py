"""Turning labels as written into a model's class numbers."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from epsball.data.dataset import Dataset, Label
from epsball.data.folders import training_classes
from epsball.messages import EpsballError, note, require, some_of
from epsball.stats import chance_of_at_least

_SAMPLE = 32
_WORDNET_ID = re.compile(r"n\d{8}")


@dataclass(frozen=True)
class ModelClasses:
    """What a model can say about its classes."""

    count: int
    names: Sequence[str] | None
    predict: Callable[[Sequence[int]], Tensor]
    """Its predictions for rows of the data."""


def class_numbers(data: Dataset, model: ModelClasses) -> tuple[Tensor | None, Tensor | None]:
    """The labels and the table's targets for the rows in use."""
    if data.labels is None:
        return None, None
    numeric = [isinstance(label, int) for label in data.labels]
    if any(numeric) and not all(numeric):
        row = numeric.index(False)
        raise EpsballError(f"The labels mix numbers and names: {data.names[row]!r} has {data.labels[row]!r}.")
    written = {*data.labels, *(data.targets or ())}
    if all(numeric):
        base = _settle_base(data, model) if data.label_base is None else data.label_base
        meaning = _by_own_names(data, model) or {label: label - base for label in written if isinstance(label, int)}
    else:
        meaning = _by_name(sorted(map(str, written)), data, model)

    def numbers(column: Sequence[Label], what: str) -> Tensor:
        for row in data.rows:
            if not 0 <= meaning.get(column[row], -1) < model.count:
                raise EpsballError(
                    f"Image {data.names[row]!r} has the {what} {column[row]!r}, but the model's classes are 0 to "
                    f"{model.count - 1}. If labels count from 1, give --label-base 1."
                )
        return torch.tensor([meaning[column[row]] for row in data.rows], dtype=torch.long)

    return numbers(data.labels, "label"), None if data.targets is None else numbers(data.targets, "target")


def _settle_base(data: Dataset, model: ModelClasses) -> int:
    """Scores a sample both ways, and takes a clear winner."""
    everything = torch.tensor(data.labels)
    rows = range(len(everything))[:: max(len(everything) // _SAMPLE, 1)][:_SAMPLE]
    labels, predictions = everything[list(rows)], model.predict(rows).cpu()
    hits = [int((predictions == labels - base).sum()) for base in (0, 1)]
    base = int(hits[1] > hits[0])
    scores = (
        f"the model gets {hits[0]} of {len(rows)} sample images right counting from 0, and {hits[1]} counting from 1"
    )
    clear = hits[base] > 3 * hits[1 - base] and chance_of_at_least(hits[base], len(rows), 1 / model.count) <= 0.01
    require(clear, f"It is not clear what the labels count from: {scores}. Give --label-base 0 or 1.")
    note(f"The labels count from {base}: {scores}.")
    return base


def _by_own_names(data: Dataset, model: ModelClasses) -> dict[Label, int]:
    """Data and model may list the same class names in different orders."""
    ours, matches = (
        [_plain(name) for name in data.class_names or ()],
        _matches(data.class_names or (), model.names or ()),
    )
    in_order = ours == [_plain(name) for name in model.names or ()][: len(ours)]
    if in_order or any(len(numbers) != 1 for numbers in matches.values()):
        return {}
    note("The data's classes are matched to the model's by name.")
    return {number: matches[name][0] for number, name in enumerate(data.class_names or ())}


def _by_name(names: list[str], data: Dataset, model: ModelClasses) -> dict[Label, int]:
    known = model.names
    if model.count == 1000 and all(_WORDNET_ID.fullmatch(name) for name in names):
        from timm.data import ImageNetInfo

        known = ImageNetInfo().label_names()
    if known is None:
        folders = training_classes(data.path) if data.path else []
        known = folders if set(names) <= set(folders) else names
        require(
            len(known) == model.count,
            f"The data names {len(known)} classes ({some_of(known, 3)}), and the model has {model.count} without "
            "names. List the model's classes in order, one a line, in a file for --classes.",
        )
        note("The model has no class names, so the data's are numbered in sorted order. --classes gives another.")
    matches = _matches(names, known)
    problems = [
        f"{some_of(found)} match {how}"
        for how, found in (
            ("none of the model's classes", [name for name in names if not matches[name]]),
            ("several of the model's classes", [name for name in names if len(matches[name]) > 1]),
        )
        if found
    ]
    require(not problems, f"The class names {', and '.join(problems)}. Rename them, or use class numbers.")
    return {name: numbers[0] for name, numbers in matches.items()}


def _matches(names: Sequence[str], known: Sequence[str]) -> dict[str, list[int]]:
    """For each name, the classes that are called that, or else those that have it among their synonyms."""
    whole, synonyms = defaultdict(list), defaultdict(list)
    for number, description in enumerate(known):
        whole[_plain(description)].append(number)
        for synonym in set(map(_plain, description.split(","))):
            synonyms[synonym].append(number)
    return {name: whole.get(_plain(name)) or synonyms.get(_plain(name), []) for name in names}


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()
