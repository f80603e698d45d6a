"""What an attack wants, and the per-image losses that it maximises to get there."""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from epsball.core.grammar import Bounded, within

NO_ANSWER = -1
"""The prediction for scores that are not finite. It is never right, and never the target."""

_SATURATION = -12.0


@dataclass(frozen=True)
class Goal:
    """Leave the label, or reach the target if there is one.

    With `any_class`, the target only steers the loss and every wrong class counts as a success.
    """

    labels: Tensor
    targets: Tensor | None = None
    any_class: bool = False
    clean_logits: Tensor | None = None
    """For a loss that measures change, as in TRADES."""

    def to(self, device: torch.device) -> "Goal":
        targets, logits = (None if value is None else value.to(device) for value in (self.targets, self.clean_logits))
        return Goal(self.labels.to(device), targets, self.any_class, logits)

    def margin(self, logits: Tensor) -> Tensor:
        """In units of logits: positive where the goal is reached, and elsewhere minus the gap that is left."""
        if self.targets is not None and not self.any_class:
            lead = pick(logits, self.targets) - without(logits, self.targets).amax(1)
            return lead.where(has_answer(logits), -math.inf)
        own = pick(logits, self.labels)
        lead = without(logits, self.labels).amax(1) - own
        if self.targets is not None:
            lead = lead.where(lead >= 0, pick(logits, self.targets) - own)
        return lead.where(has_answer(logits), math.inf)

    def is_reached_by(self, predicted: Tensor) -> Tensor:
        return predicted != self.labels if self.targets is None or self.any_class else predicted == self.targets


def has_answer(logits: Tensor) -> Tensor:
    """False for a row with a NaN or no finite maximum. Minus infinity only rules a class out."""
    return logits.detach().amax(1).abs() < math.inf


def predictions(logits: Tensor) -> Tensor:
    return logits.argmax(1).where(has_answer(logits), NO_ANSWER)


def pick(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.gather(1, classes[:, None])[:, 0]


def without(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.scatter(1, classes[:, None], -math.inf)


def rivals(logits: Tensor, labels: Tensor, most: int) -> Tensor:
    """The likeliest classes other than the label, likeliest first."""
    finite = logits.nan_to_num()  # so that the label ranks below even a class that the model has masked out
    return without(finite, labels).topk(min(most, logits.shape[1] - 1)).indices


class Loss(Protocol):
    def __call__(self, logits: Tensor, goal: Goal) -> Tensor:
        """One value per image; higher is better for the attacker."""


@dataclass(frozen=True)
class CrossEntropy(Bounded):
    """Cross-entropy, continued as a straight line where fp32 would round its gradient away."""

    temperature: float = within("(0, inf)", 1.0)

    def __call__(self, logits: Tensor, goal: Goal) -> Tensor:
        logits = logits if self.temperature == 1 else logits / self.temperature
        classes = goal.labels if goal.targets is None else goal.targets
        # Cross-entropy is softplus(log_odds), so both branches have gradients of the same direction.
        log_odds = without(logits, classes).logsumexp(1) - pick(logits, classes)
        tangent = math.exp(_SATURATION) * (1 + log_odds - _SATURATION)
        loss = torch.where(log_odds < _SATURATION, tangent, F.cross_entropy(logits, classes, reduction="none"))
        return loss if goal.targets is None else -loss


@dataclass(frozen=True)
class Logit:
    """The target's logit alone, which keeps targeted transfer growing with the steps (Zhao et al., 2021)."""

    def __call__(self, logits: Tensor, goal: Goal) -> Tensor:
        return -pick(logits, goal.labels) if goal.targets is None else pick(logits, goal.targets)


@dataclass(frozen=True)
class Margin:
    """The logit of the target, or of the best other class, less the one that it must overtake.

    It is the loss of Carlini and Wagner (2017), without their cap.
    """

    def __call__(self, logits: Tensor, goal: Goal) -> Tensor:
        if goal.targets is not None and goal.any_class:
            return pick(logits, goal.targets) - pick(logits, goal.labels)
        return goal.margin(logits)


@dataclass(frozen=True)
class Dlr:
    """The margin over the spread of the top logits (Croce and Hein, 2020). With too few classes, the plain margin."""

    def substitute(self, classes: int) -> list[str]:
        """What a report must say of a model with this many classes."""
        where = "wherever it has a target" if classes == 3 else "everywhere"
        return [f"With {classes} classes, the DLR loss is replaced by the plain margin {where}."] if classes < 4 else []

    def __call__(self, logits: Tensor, goal: Goal) -> Tensor:
        margin = Margin()(logits, goal)
        needed = 3 if goal.targets is None else 4
        if logits.shape[1] < needed:
            return margin
        top = logits.topk(needed).values
        return margin / (top[:, 0] - top[:, 2:].mean(1) + 1e-12)
