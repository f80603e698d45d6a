"""Error bars and paired comparisons."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

_Z_95 = float(special.ndtri(0.975))


def share(hits: int, count: int) -> float | None:
    return hits / count if count else None


def wilson(hits: int, count: int) -> tuple[float, float]:
    """The Wilson 95% interval of a proportion. With no trials it is the whole range."""
    if count == 0:
        return 0.0, 1.0
    # Written out because importing scipy.stats adds half a second to every command.
    centre = (hits + _Z_95**2 / 2) / (count + _Z_95**2)
    reach = _Z_95 * (hits * (count - hits) / count + _Z_95**2 / 4) ** 0.5 / (count + _Z_95**2)
    return (centre - reach if hits else 0.0), (centre + reach if hits < count else 1.0)


def median(values: ArrayLike) -> float:
    """The lower of two middle values: the smallest budget that breaks half of the images."""
    ordered = np.sort(values)
    return float(ordered[(len(ordered) - 1) // 2]) if len(ordered) else math.nan


def median_interval(values: ArrayLike) -> tuple[float, float]:
    """At least 95%, for values from 0 up with any distribution: two of them, chosen by the binomial law."""
    ordered = np.concatenate([[0], np.sort(values), [math.inf]])
    count = len(ordered) - 2
    rank = int((special.bdtr(np.arange(count), count, 0.5) <= 0.025).sum())
    return float(ordered[rank]), float(ordered[-1 - rank])


def paired_median_interval(first: NDArray[Any], second: NDArray[Any]) -> tuple[float, float]:
    """A 95% interval for the second median less the first, from 2,000 seeded resamples of the pairs."""
    generator = np.random.default_rng(0)
    samples = (generator.integers(len(first), size=len(first)) for _ in range(2000))
    differences = np.array([median(second[rows]) - median(first[rows]) for rows in samples])
    differences[np.isnan(differences)] = 0  # both are infinite
    differences.sort()
    return float(differences[49]), float(differences[-50])


def chance_of_at_least(hits: int, count: int, probability: float) -> float:
    return float(special.bdtrc(hits - 1, count, probability)) if hits else 1.0


def mcnemar(gained: int, lost: int) -> float:
    """The exact two-sided p-value for paired outcomes, from the pairs that disagree."""
    return min(1.0, 2 * chance_of_at_least(max(gained, lost), gained + lost, 0.5))


def paired_interval(gained: int, lost: int, count: int) -> tuple[float, float]:
    """A 95% interval for (gained - lost) / count: Wald's, with half a pair added to each cell (Agresti and Min)."""
    total = count + 2
    difference = (gained - lost) / total
    reach = _Z_95 * ((gained + lost + 1) / total - difference**2) ** 0.5 / total**0.5
    return max(-1.0, difference - reach), min(1.0, difference + reach)
