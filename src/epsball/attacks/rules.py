"""Rules that reshape a gradient before the step is taken."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from epsball.attacks.problem import Problem
from epsball.attacks.resampling import blur_matrix, resample
from epsball.messages import require
from epsball.rows import normalised


@dataclass(frozen=True)
class Position:
    """Where the gradient was taken, for rules that look around."""

    problem: Problem
    images: Tensor
    step: int


class Rule(ABC):
    def init(self, clean: Tensor) -> Any:
        """The rule's memory: None, or tensors with one row per image."""
        return None

    @abstractmethod
    def update(self, gradient: Tensor, memory: Any, at: Position) -> tuple[Tensor, Any]:
        """The new gradient and the new memory."""


@dataclass(frozen=True)
class Momentum(Rule):
    """A running sum of L1-normalised gradients (Dong et al., 2018)."""

    decay: float = 1.0

    def __post_init__(self) -> None:
        require(self.decay >= 0, f"Momentum's decay must be at least 0, not {self.decay}.")

    def init(self, clean: Tensor) -> Tensor:
        return torch.zeros_like(clean)

    def update(self, gradient: Tensor, memory: Tensor, at: Position) -> tuple[Tensor, Tensor]:
        velocity = normalised(gradient, 1).add_(memory, alpha=self.decay)
        return velocity, velocity


@dataclass(frozen=True)
class TranslationInvariance(Rule):
    """Blurs the gradient with a Gaussian, which stands in for shifting the image (Dong et al., 2019)."""

    size: int = 15
    sigmas: float = 3.0
    """Standard deviations from the kernel's centre to its edge."""

    def __post_init__(self) -> None:
        require(self.size > 0 and self.size % 2 == 1, f"ti's size must be odd, not {self.size}.")

    def update(self, gradient: Tensor, memory: None, at: Position) -> tuple[Tensor, None]:
        spread = torch.linspace(-self.sigmas, self.sigmas, self.size, device=gradient.device, dtype=gradient.dtype)
        kernel = (-spread.square() / 2).softmax(0)
        return resample(gradient, *(blur_matrix(length, kernel) for length in gradient.shape[-2:])), None
