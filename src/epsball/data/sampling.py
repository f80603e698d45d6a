"""Taking some of a data set's images so that its classes keep their shares."""

from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import special

from epsball.core.stats import chance_of_at_least

_GOLDEN_RATIO = (5**0.5 - 1) / 2
_LARGE_SHARE = 0.05
_SURELY_NO_ACCIDENT = 10


def sample(rows: Sequence[int], labels: Sequence[Hashable], skip: int, limit: int | None) -> Sequence[int]:
    """A range of the rows in an order that depends on their labels alone, so that ranges never overlap.

    Shuffled data keeps its own order.
    """
    if is_shuffled(labels):
        return rows[skip:][:limit]
    return [rows[position] for position in sorted(_interleaved(_coded(labels))[skip:][:limit].tolist())]


def is_shuffled(labels: Sequence[Hashable]) -> bool:
    """Whether neighbours share a class no more often than by chance, and no class leans towards one end."""
    classes = _coded(labels)
    sizes = np.bincount(classes)
    count = len(classes)
    if len(sizes) < 2:
        return True
    repeats = int((classes[1:] == classes[:-1]).sum())
    in_one_run_each = repeats == count - len(sizes)
    if in_one_run_each and (2 * len(sizes) <= count or (count >= _SURELY_NO_ACCIDENT and _ascends(labels))):
        return False
    chance_of_repeat = float((sizes * (sizes - 1)).sum()) / (count * (count - 1))
    chance_of_runs = chance_of_at_least(repeats, count - 1, chance_of_repeat)
    # The Kruskal-Wallis test, with positions as ranks.
    lean = np.bincount(classes, np.arange(count) - (count - 1) / 2)
    chance_of_lean = float(special.chdtrc(len(sizes) - 1, 12 * (lean**2 / sizes).sum() / (count * (count + 1))))
    # Sorted data is exponentially unlikely in its size, so more data can be held to a stricter level.
    return min(chance_of_runs, chance_of_lean) > min(1e-3, count**-2.0)


def _coded(labels: Sequence[Hashable]) -> np.ndarray[Any, Any]:
    codes = {label: code for code, label in enumerate(dict.fromkeys(labels))}
    return np.array([codes[label] for label in labels], dtype=np.int64)


def _ascends(labels: Sequence[Any]) -> bool:
    return all(type(one) is type(following) and one <= following for one, following in pairwise(labels))


def _interleaved(classes: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Positions in an order that spreads each class evenly from start to end."""
    sizes = np.bincount(classes)
    rank = classes.argsort(kind="stable").argsort()
    place_in_class = rank - (sizes.cumsum() - sizes)[classes]
    # Small classes take turns from all over the list. Otherwise 100 of ImageNet's images would all be animals.
    offsets = np.where(sizes >= _LARGE_SHARE * len(classes), 0.5, (0.5 + np.arange(len(sizes)) * _GOLDEN_RATIO) % 1)
    turns: np.ndarray[Any, Any] = (place_in_class + offsets[classes]) / sizes[classes]
    return turns.argsort(kind="stable")
