"""What every threat model can do, given its distance and its projection."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from fractions import Fraction
from typing import ClassVar

from torch import Tensor

from epsball.core.batch import normalised, norms, per_image, square_window
from epsball.core.rng import Rng
from epsball.runtime.messages import require

LEVELS = 255

_FAR = 1e6
"""A multiple of eps that lies so far outside the ball that only its direction counts."""

Proposal = tuple[Tensor | None, Tensor]
"""The rows for which there is a proposal, or None for all, and an image for each of them."""


@dataclass(frozen=True)
class Threat(ABC):
    """The images in [0, 1] within distance `eps` of a clean one. Write `distance` and `shorten`; the rest follows."""

    eps: float

    takes_small_steps: ClassVar[bool] = True
    """Whether a search can cross the ball in small steps. In a sparse one, the projection undoes them."""
    steps_by_sign: ClassVar[bool] = False
    """Whether `direction` ignores the sizes of the gradient's values."""
    rounding_slack: ClassVar[float] = 1e-6
    """Floats put a change of 8 levels a little above or below 8 / 255."""

    @abstractmethod
    def distance(self, images: Tensor, clean: Tensor) -> Tensor:
        """One value per image, which is infinite for a change that no eps allows."""

    @abstractmethod
    def shorten(self, change: Tensor) -> Tensor:
        """The nearest perturbation that is inside the ball. It may overwrite `change`."""

    @property
    def norm(self) -> str:
        """Its name in results, with its options: a figure means nothing without them."""
        options = ",".join(f"{one.name}={getattr(self, one.name)}" for one in fields(self)[1:] if one.repr)
        return type(self).__name__.lower() + (options and f"({options})")

    @property
    def label(self) -> str:
        levels = Fraction(self.eps * LEVELS).limit_denominator(10)
        in_levels = 0 < self.eps < 1 and abs(levels / LEVELS - self.eps) < 1e-12 and round(self.eps, 4) != self.eps
        return f"{float(levels):g}/255" if in_levels else f"{self.eps:g}"

    def project(self, images: Tensor, clean: Tensor) -> Tensor:
        """The images, moved into the ball and into [0, 1]."""
        return self.shorten(images - clean).add_(clean).clamp_(0, 1)

    def tolerance(self, images: Tensor) -> float:
        """How far past eps the rounding of floats may carry the distance of a projected image."""
        return 1e-5 * self.eps + 1e-6 / max(self.per_value(images), 1e-6)

    def direction(self, gradient: Tensor) -> Tensor:
        """The step of length 1 that gains most along the gradient.

        The default joins the ball's farthest points against and along the gradient, so that it also leads back
        through a ball that is not symmetric.
        """
        far = normalised(gradient, math.inf) * (_FAR * self.eps)
        backward = self.shorten(-far)
        return (self.shorten(far) - backward) / max(2 * self.eps, 1e-30)

    def sample(self, clean: Tensor, rng: Rng) -> Tensor:
        """A random perturbation inside the ball."""
        noise = rng.centred(*clean.shape[1:]).to(clean.dtype)
        return self.shorten(noise * (2 * self.eps * self.per_value(clean)))

    def per_value(self, images: Tensor) -> float:
        """How far a value of such images moves in an even change of length 1."""
        return float(self.direction(images.new_ones(1, *images.shape[1:])).abs().max())

    def square_start(self, clean: Tensor, rng: Rng) -> Tensor:
        """The Square attack's first perturbation: vertical stripes on the edge of the ball."""
        _, channels, height, width = clean.shape
        stripes = rng.signs(channels, 1, width).to(clean.dtype).expand(-1, -1, height, -1)
        return self.shorten(stripes * (2 * self.eps * self.per_value(clean)))

    def square_proposal(self, images: Tensor, clean: Tensor, side: int, rng: Rng, may_skip: bool) -> Proposal:
        """The Square attack's next images: each channel of a random square goes up or down as far as it may.

        If it `may_skip`, a threat can leave out the rows that would not change.
        """
        window, signs = random_square(images, side, rng)
        values = signs.expand_as(window).to(images.dtype) * (2 * self.eps * self.per_value(clean))
        change = (images - clean).flatten(2).scatter_(2, window, values)
        return None, self.project(clean + change.view_as(clean), clean)

    def for_8_bits(self) -> "Threat":
        """The part of this threat that a saved file can hold."""
        require(
            self.eps == 0 or self.eps * LEVELS > 1 - 1e-6,
            f"No change within eps = {self.label} survives rounding to 8 bits, so saved images would equal the clean "
            "ones. Use at least 1/255, or `evaluate`, which does not round.",
        )
        return self

    def to_8_bits(self, images: Tensor, clean: Tensor) -> Tensor:
        """The images rounded to whole levels, still inside the ball. `clean` must be at whole levels.

        Rounding may lengthen a small change or erase it, so the default bisects for the largest multiple that fits.
        """
        change = images - clean

        def rounded(scale: Tensor) -> Tensor:
            return to_levels((clean + per_image(scale) * change).clamp_(0, 1))

        low = change.new_zeros(len(change))
        high = 1 + 1 / (LEVELS * norms(change, math.inf).clamp_min(1e-6))
        for _ in range(16):
            middle = (low + high) / 2
            fits = self.distance(rounded(middle), clean) <= self.eps + self.rounding_slack
            low, high = middle.where(fits, low), high.where(fits, middle)
        return rounded(low)


def random_square(images: Tensor, side: int, rng: Rng) -> tuple[Tensor, Tensor]:
    """A `square_window` for each image, and [N, C, 1] signs."""
    draws = rng.uniform(2 + images.shape[1])
    return square_window(images, min(max(side, 1), *images.shape[2:]), draws), (draws[:, 2:, None] - 0.5).sign_()


def to_levels(images: Tensor) -> Tensor:
    return from_levels((images * LEVELS).round_())


def from_levels(levels: Tensor) -> Tensor:
    """Floats from 0 to 255, scaled in place. Given a plain number, CUDA would multiply by its rounded reciprocal."""
    return levels.div_(levels.new_full((), LEVELS))
