"""Rules that choose where a gradient is taken, and reshape it before the step."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from epsball.attacks.problem import Problem
from epsball.attacks.views.resampling import blur_matrix, resample
from epsball.core.batch import normalised
from epsball.runtime.messages import require


@dataclass(frozen=True)
class Position:
    """Where the search stands, for rules that look around."""

    problem: Problem
    images: Tensor
    step: int
    stride: float
    """How far a step moves a typical value."""

    def noise(self, radius: float, *site: int | str) -> Tensor:
        """Uniform, with `radius` in units of eps."""
        draws = self.problem.rng.at(self.step, *site).centred(*self.images.shape[1:])
        return draws.to(self.images.dtype).mul_(radius * self.problem.radius)

    def gradient(self, images: Tensor, *site: int | str) -> Tensor:
        return self.problem.gradient(images, self.step, *site).gradient


class Rule(ABC):
    """A change to the gradient between the model and the step."""

    order: ClassVar[int] = 1
    """Rules that take more gradients come first, and momentum remembers what all others made of them."""

    @property
    def readings(self) -> int:
        """The gradients that `update` takes itself."""
        return 0

    def init(self, clean: Tensor) -> Any:
        """The rule's memory: None, or tensors with one row per image."""
        return None

    def probe(self, memory: Any, at: Position) -> Tensor:
        """Where the gradient for `update` is to be taken."""
        return at.images

    @abstractmethod
    def update(self, gradient: Tensor, memory: Any, at: Position) -> tuple[Tensor, Any]:
        """The new gradient and the new memory."""


@dataclass(frozen=True)
class Momentum(Rule):
    """A running sum of L1-normalised gradients (Dong et al., 2018)."""

    decay: float = 1.0

    order: ClassVar[int] = 2

    def __post_init__(self) -> None:
        require(self.decay >= 0, f"Momentum's decay must be at least 0, not {self.decay}.")

    def init(self, clean: Tensor) -> Tensor:
        return torch.zeros_like(clean)

    def update(self, gradient: Tensor, memory: Tensor, at: Position) -> tuple[Tensor, Tensor]:
        velocity = normalised(gradient, 1).add_(memory, alpha=self.decay)
        return velocity, velocity


@dataclass(frozen=True)
class Nesterov(Momentum):
    """Momentum that takes its gradient where it is heading (Lin et al., 2020)."""

    def probe(self, memory: Tensor, at: Position) -> Tensor:
        return at.images.add(memory, alpha=self.decay * at.stride * memory[0].numel())


@dataclass(frozen=True)
class TranslationInvariance(Rule):
    """Blurs the gradient with a Gaussian, which stands in for shifting the image (Dong et al., 2019)."""

    size: int = 15
    sigmas: float = 3.0
    """Standard deviations from the kernel's centre to its edge."""

    def __post_init__(self) -> None:
        require(self.size % 2 == 1 and self.size < 10_000, f"ti's size must be odd and below 10,000, not {self.size}.")

    def update(self, gradient: Tensor, memory: None, at: Position) -> tuple[Tensor, None]:
        spread = torch.linspace(-self.sigmas, self.sigmas, self.size, device=gradient.device, dtype=gradient.dtype)
        kernel = (-spread.square() / 2).softmax(0)
        return resample(gradient, *(blur_matrix(length, kernel) for length in gradient.shape[-2:])), None


@dataclass(frozen=True)
class Compression(Rule):
    """Takes a power of the gradient's size, so that a few large values do not dominate the momentum."""

    power: float = 0.2

    def update(self, gradient: Tensor, memory: None, at: Position) -> tuple[Tensor, None]:
        return gradient.abs().pow_(self.power).mul_(gradient.sign()), None


@dataclass(frozen=True)
class VarianceTuning(Rule):
    """Adds how the last step's gradient differed from those around it (Wang and He, 2021)."""

    samples: int = 5
    radius: float = 1.5
    """In units of eps."""

    order: ClassVar[int] = 0

    def __post_init__(self) -> None:
        require(self.samples >= 1, f"vt needs at least 1 sample, not {self.samples}.")

    @property
    def readings(self) -> int:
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
    """MEF: averages gradients at nearby points, each nudged by its own earlier ones (Qiu et al., 2024)."""

    samples: int = 20
    radius: float = 2.0
    nudge: float = 0.15
    """Both in units of eps."""
    decay: float = 0.9

    order: ClassVar[int] = 0

    def __post_init__(self) -> None:
        require(1 <= self.samples <= 1000, f"mef takes 1 to 1,000 samples, not {self.samples}.")

    @property
    def readings(self) -> int:
        return self.samples - 1

    def init(self, clean: Tensor) -> Tensor:
        return clean.new_zeros(len(clean), self.samples, *clean.shape[1:])

    def probe(self, memory: Tensor, at: Position, sample: int = 0) -> Tensor:
        nearby = at.noise(self.radius, "mef", sample).add_(at.images)
        return nearby.add_(memory[:, sample], alpha=self.nudge * at.problem.radius)

    def update(self, gradient: Tensor, memory: Tensor, at: Position) -> tuple[Tensor, Tensor]:
        total = torch.zeros_like(gradient)
        for sample in range(self.samples):
            slope = at.gradient(self.probe(memory, at, sample), "mef", sample) if sample else gradient
            memory[:, sample].mul_(-self.decay).add_(normalised(slope, 1), alpha=slope[0].numel())
            total.add_(slope, alpha=1 / self.samples)
        return total, memory
