"""The L-infinity ball."""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from epsball.core.batch import norms, per_image, rows_where
from epsball.core.rng import Rng
from epsball.core.threats.norm import Norm, shrunk, time_moving
from epsball.core.threats.threat import LEVELS, Proposal, random_square, to_levels
from epsball.runtime.messages import require


@dataclass(frozen=True)
class Linf(Norm):
    """No value changes by more than eps."""

    steps_by_sign = True

    def __post_init__(self) -> None:
        require(self.eps <= 1, f"eps = {self.eps:g} is more than the whole pixel range. Did you mean {self.eps:g}/255?")

    def distance(self, images: Tensor, clean: Tensor) -> Tensor:
        return norms(images - clean, math.inf)

    def shorten(self, change: Tensor) -> Tensor:
        return change.clamp_(-self.eps, self.eps)

    def project_to(self, images: Tensor, clean: Tensor, radii: Tensor) -> Tensor:
        return (images - clean).clamp_(per_image(-radii), per_image(radii)).add_(clean).clamp_(0, 1)

    def step_like(self, change: Tensor, gradient: Tensor, mean_square: Tensor) -> Tensor:
        """A soft sign, so that a value whose gradient keeps turning can settle inside the ball."""
        return (gradient / mean_square.sqrt().add_(1e-20)).mul_(per_image(self.length(change)))

    def proximal(self, change: Tensor, strength: Tensor) -> Tensor:
        """By Moreau's decomposition, what is left after a projection onto the L1 ball."""
        return change - shrunk(change, change.abs(), strength)

    def _shortest_step(self, gradient: Tensor, room: Tensor, gain: Tensor) -> Tensor:
        """All values move at the same speed."""
        return time_moving(gradient.abs(), room, gain).mul_(gradient.sign())

    def direction(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def sample(self, clean: Tensor, rng: Rng) -> Tensor:
        return rng.uniform(*clean.shape[1:]).to(clean.dtype).mul_(2 * self.eps).sub_(self.eps)

    def per_value(self, images: Tensor) -> float:
        return 1.0

    def square_proposal(self, images: Tensor, clean: Tensor, side: int, rng: Rng, may_skip: bool) -> Proposal:
        """The default's images, as in Andriushchenko et al. (2020), with no work outside the square."""
        window, signs = random_square(images, side, rng)
        values = clean.flatten(2).gather(2, window).add_(signs, alpha=self.eps).clamp_(0, 1)
        if not may_skip:
            return None, images.flatten(2).scatter(2, window, values).view_as(images)
        rows = rows_where((values - images.flatten(2).gather(2, window)).abs_().amax((1, 2)) > 1e-7)
        proposals = images.index_select(0, rows)
        proposals.flatten(2).scatter_(2, window.index_select(0, rows), values.index_select(0, rows))
        return rows, proposals

    def for_8_bits(self) -> "Linf":
        super().for_8_bits()
        return replace(self, eps=math.floor(self.eps * LEVELS + 1e-6) / LEVELS)

    def to_8_bits(self, images: Tensor, clean: Tensor) -> Tensor:
        return to_levels(self.for_8_bits().project(images, clean))
