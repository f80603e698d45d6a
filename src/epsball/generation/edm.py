"""The sampler of Karras et al. (2022), their Algorithm 2: Heun's method down a ladder of noise levels."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise

from torch import Tensor


@dataclass(frozen=True)
class Heun:
    """The defaults are the paper's."""

    steps: int = 18
    sigma_min: float = 0.002
    sigma_max: float = 80.0
    rho: float = 7.0
    churn: float = 0.0
    """How much fresh noise goes in over the whole run. The next three say where, and how strong it is."""
    churn_min: float = 0.05
    churn_max: float = 50.0
    churn_noise: float = 1.003

    def within(self, lowest: float, highest: float) -> "Heun":
        """The same, kept to the noise levels that a model knows."""
        return replace(self, sigma_min=max(self.sigma_min, lowest), sigma_max=min(self.sigma_max, highest))

    def noise_levels(self) -> list[float]:
        first, last = self.sigma_max ** (1 / self.rho), self.sigma_min ** (1 / self.rho)
        return [(first + (last - first) * step / max(self.steps - 1, 1)) ** self.rho for step in range(self.steps)]

    def sample(self, denoise: Callable[[Tensor, float], Tensor], noise: Callable[[], Tensor]) -> Tensor:
        samples = self.sigma_max * noise()
        for sigma, next_sigma in pairwise([*self.noise_levels(), 0.0]):
            if self.churn and self.churn_min <= sigma <= self.churn_max:
                raised = sigma * min(1 + self.churn / self.steps, math.sqrt(2))
                samples = samples + math.sqrt(raised**2 - sigma**2) * self.churn_noise * noise()
                sigma = raised
            slope = (samples - denoise(samples, sigma)) / sigma
            if next_sigma:
                euler = samples + (next_sigma - sigma) * slope
                slope = (slope + (euler - denoise(euler, next_sigma)) / next_sigma) / 2
            samples = samples + (next_sigma - sigma) * slope
        return samples
