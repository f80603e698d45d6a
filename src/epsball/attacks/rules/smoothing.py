"""Rules that even out one gradient."""

from dataclasses import dataclass

import torch
from torch import Tensor

from epsball.attacks.rules import Position, Rule
from epsball.attacks.views.resampling import blur_matrix, resample
from epsball.runtime.messages import require


@dataclass(frozen=True)
class TranslationInvariance(Rule):
    """Blurs the gradient with a Gaussian, which stands in for shifting the image (Dong et al., 2019).

    The convolution is done as one matrix product for each axis. The default size is meant for ImageNet.
    """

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
    """Takes a power of the gradient's size, so that a few large values do not dominate the momentum.

    It is our own. Each value keeps its sign.
    """

    power: float = 0.2

    def update(self, gradient: Tensor, memory: None, at: Position) -> tuple[Tensor, None]:
        return gradient.abs().pow_(self.power).mul_(gradient.sign()), None
