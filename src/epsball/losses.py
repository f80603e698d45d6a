"""What an attack wants, and the per-image losses that it maximises to get there."""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True)
class Goal:
    """Leave the label, or reach the target if there is one.

    With `any_class`, the target only steers the loss and every wrong class counts as a success.
    """

    labels: Tensor
    targets: Tensor | None = None
    any_class: bool = False

    def reached(self, predictions: Tensor) -> Tensor:
        return predictions != self.labels if self.targets is None or self.any_class else predictions == self.targets

    def margin(self, logits: Tensor) -> Tensor:
        """Positive where the goal is reached, in units of logits."""
        if self.targets is None or self.any_class:
            return without(logits, self.labels).amax(1) - pick(logits, self.labels)
        return pick(logits, self.targets) - without(logits, self.targets).amax(1)


def pick(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.gather(1, classes[:, None])[:, 0]


def without(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.scatter(1, classes[:, None], -math.inf)


class Loss(Protocol):
    def __call__(self, logits: Tensor, goal: Goal) -> Tensor:
        """One value per image; higher is better for the attacker."""


@dataclass(frozen=True)
class CrossEntropy:
    """Cross-entropy, continued as a straight line where fp32 would round its gradient away."""

    def __call__(self, logits: Tensor, goal: Goal) -> Tensor:
        classes = goal.labels if goal.targets is None else goal.targets
        # Cross-entropy is softplus(log_odds), so both branches have gradients of the same direction.
        log_odds = without(logits, classes).logsumexp(1) - pick(logits, classes)
        tangent = math.exp(_SATURATION) * (1 + log_odds - _SATURATION)
        loss = torch.where(log_odds < _SATURATION, tangent, F.cross_entropy(logits, classes, reduction="none"))
        return loss if goal.targets is None else -loss


_SATURATION = -12.0
