"""What the jobs return."""

from dataclasses import dataclass, field, fields
from typing import Any, Self

import pandas as pd
from torch import Tensor

from epsball.attacks.attack import Attack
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
class Training(Result):
    """The accuracies are those of `model`, by the fast suite."""

    model: Model = field(repr=False)
    """A new model, with the weights of the best epoch."""
    clean_accuracy: float
    robust_accuracy: float
    interval: tuple[float, float]
    history: list[dict[str, Any]] = field(repr=False)
    """For each epoch, the loss and the accuracies on the held-out images."""
