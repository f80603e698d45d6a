"""What the jobs return."""

from dataclasses import dataclass, field, fields
from typing import Any, Self

import pandas as pd
from torch import Tensor

from epsball.attacks.attack import Attack
from epsball.core.threats import parse_amount
from epsball.evaluation.distance.summary import stands
from epsball.models.model import Model


@dataclass(frozen=True)
class Result:
    """What a job found."""

    summary: dict[str, Any] = field(repr=False)
    """The contents of summary.json."""
    rows: pd.DataFrame = field(repr=False)
    """The per-image results."""
    warnings: list[str]

    @classmethod
    def of(cls, summary: dict[str, Any], rows: pd.DataFrame, **given: Any) -> Self:
        """A field that is not given is the summary's entry of that name."""
        given |= {"summary": summary, "rows": rows}
        return cls(**given, **{one.name: summary[one.name] for one in fields(cls) if one.name not in given})

    @property
    def cells(self) -> list[dict[str, Any]]:
        """For an attack or transfer: each source, attack and target, with its `fooling_rate` and `interval`."""
        return list(self.summary["cells"])


@dataclass(frozen=True)
class AttackResult(Result):
    """What `attack` made, and how well it worked."""

    images: Tensor = field(repr=False)
    """[N, C, H, W] in [0, 1]."""
    success: Tensor = field(repr=False)
    """[N]: the model gets the image wrong, or with `targets`, answers the target."""
    queries: Tensor = field(repr=False)
    """[N]: the forward passes that the attack spent on each image, apart from verdicts."""
    attack: Attack = field(repr=False)
    """The attack with whatever was fitted for it, such as a universal perturbation, to use on other images."""
    clean_accuracy: float | None
    robust_accuracy: float | None
    """Accuracy under this one attack, which is only an upper bound on robustness."""
    error_rate: float | None
    """The share of all images that are wrong after the attack."""
    fooling_rate: float | None
    """The share of the images right when clean that are wrong after the attack."""


@dataclass(frozen=True)
class Evaluation(Result):
    """With several budgets, everything but `curve` is for the largest."""

    images: Tensor = field(repr=False)
    """[N, C, H, W]: the adversarial example that was found, or else the clean image."""
    robust: Tensor = field(repr=False)
    """[N]: right when clean, and under every attack."""
    clean_accuracy: float | None
    robust_accuracy: float | None
    interval: tuple[float, float]
    """The Wilson 95% interval of the robust accuracy."""
    curve: list[dict[str, Any]] = field(repr=False)
    """For each budget in rising order: `eps`, `robust_accuracy` and `interval`."""
    stages: list[dict[str, Any]] = field(repr=False)
    """What each stage found and cost."""


@dataclass(frozen=True)
class Distances(Result):
    """Each distance has an example that the model gets wrong, so the true one can only be smaller."""

    distances: Tensor = field(repr=False)
    """[N]: 0 if wrong when clean, or with `targets`, already taken for the target. Infinite if nothing was found."""
    images: Tensor = field(repr=False)
    """[N, C, H, W]: the example at that distance, or else the clean image."""
    queries: Tensor = field(repr=False)
    """[N]: the forward passes that were spent on each image, apart from verdicts."""
    clean_accuracy: float | None
    median: float
    """Of all the distances, zeros included: the smallest budget that leaves at most half of the images right."""
    interval: tuple[float, float]
    """The 95% interval of the median."""
    curve: list[dict[str, Any]] = field(repr=False)
    """For up to 200 rising budgets: `eps`, `robust_accuracy` and `interval`."""

    def accuracy_at(self, eps: float | str) -> float:
        """The share of the images that need a larger change than this."""
        return float(stands(self.rows.distance.to_numpy(), parse_amount(eps, "eps")).mean())


@dataclass(frozen=True)
class Comparison(Result):
    """Each later result, set against the first."""

    differences: list[dict[str, Any]]
    """For each result and measure: `run`, `measure`, `eps`, `first`, `other`, `difference` and its `interval`."""
    worse: list[dict[str, Any]] = field(repr=False)
    """The images that a smaller change breaks than in the first result: `run`, `image`, `first` and `other`."""


@dataclass(frozen=True)
class Training(Result):
    """The accuracies are those of `model`, by the fast suite."""

    model: Model = field(repr=False)
    """A new model, with the weights of the best epoch."""
    clean_accuracy: float
    robust_accuracy: float
    interval: tuple[float, float]
    history: list[dict[str, Any]] = field(repr=False)
    """For each epoch, the loss and the accuracies on the held-out images."""
