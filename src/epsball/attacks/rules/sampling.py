"""Rules that take more gradients around the image."""

from dataclasses import dataclass

import torch
from torch import Tensor

from epsball.attacks.rules import Position, Rule
from epsball.core.batch import normalised
from epsball.core.grammar import within


@dataclass(frozen=True)
class VarianceTuning(Rule):
    """Adds how the last step's gradient differed from those around it (Wang and He, 2021).

    The default of five samples is torchattack's.
    """

    samples: int = within("[1, inf)", 5)
    radius: float = 1.5
    """In units of eps."""

    order = 0

    @property
    def extra_gradients(self) -> int:
        return self.samples

    def init(self, clean: Tensor) -> Tensor:
        return torch.zeros_like(clean)

    def update(self, gradient: Tensor, memory: Tensor, at: Position) -> tuple[Tensor, Tensor]:
        variance = -gradient
        for sample in range(self.samples):
            nearby = at.noise(self.radius, "vt", sample).add_(at.images)
            variance.add_(at.gradient(nearby, "vt", sample), alpha=1 / self.samples)
        return gradient + memory, variance


@dataclass(frozen=True)
class FlatRegion(Rule):
    """MEF: averages gradients at nearby points, each nudged by its own earlier ones (Qiu et al., 2024).

    Each sample has its own memory, so memory grows with their number.
    """

    samples: int = within("[1, 1000]", 20)
    radius: float = 2.0
    nudge: float = 0.15
    """Both in units of eps."""
    decay: float = 0.9

    order = 0

    @property
    def extra_gradients(self) -> int:
        return self.samples - 1

    def init(self, clean: Tensor) -> Tensor:
        return clean.new_zeros(len(clean), self.samples, *clean.shape[1:])

    def probe(self, memory: Tensor, at: Position, sample: int = 0) -> Tensor:
        nearby = at.noise(self.radius, "mef", sample).add_(at.images)
        return nearby.add_(memory[:, sample], alpha=self.nudge * at.problem.radius)

    def update(self, gradient: Tensor, memory: Tensor, at: Position) -> tuple[Tensor, Tensor]:
        mean = torch.zeros_like(gradient)
        for sample in range(self.samples):
            if sample:  # the search took the first
                gradient = at.gradient(self.probe(memory, at, sample), "mef", sample)
            memory[:, sample].mul_(-self.decay).add_(normalised(gradient, 1), alpha=gradient[0].numel())
            mean.add_(gradient, alpha=1 / self.samples)
        return mean, memory
