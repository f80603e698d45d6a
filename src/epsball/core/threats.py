"""Threat models: what an attacker may change."""

import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import ClassVar

import torch
from torch import Tensor

from epsball.core.batch import normalised, norms, per_image
from epsball.core.rng import Rng
from epsball.runtime.messages import require, unknown

Amount = float | str
"""A number, or text such as "8/255"."""

LEVELS = 255
_LONGEST_L2 = 10_000
"""Past the diagonal of the largest image. Far beyond it, squares overflow."""


def parse_amount(amount: Amount, name: str) -> float:
    try:
        numerator, slash, denominator = str(amount).partition("/")
        value = float(numerator) / (float(denominator) if slash else 1.0)
    except (ValueError, ZeroDivisionError):
        value = math.nan
    require(0 <= value < math.inf, f"{name} must be a number from 0 up, such as 0.03 or 8/255, not {amount!r}.")
    return float(amount) if isinstance(amount, numbers.Real) else value


@dataclass(frozen=True)
class Threat(ABC):
    """The images in [0, 1] within distance `eps` of a clean one."""

    eps: float
    norm: ClassVar[str]

    @abstractmethod
    def distance(self, images: Tensor, clean: Tensor) -> Tensor: ...

    @abstractmethod
    def shorten(self, change: Tensor) -> Tensor:
        """The nearest perturbation that is inside the ball. It may overwrite `change`."""

    def project(self, images: Tensor, clean: Tensor) -> Tensor:
        """The images, moved into the ball and into [0, 1]."""
        return self.shorten(images - clean).add_(clean).clamp_(0, 1)

    def direction(self, gradient: Tensor) -> Tensor:
        """The step of length 1 that gains most along the gradient."""
        raise NotImplementedError

    def sample(self, clean: Tensor, rng: Rng) -> Tensor:
        """A random perturbation inside the ball."""
        raise NotImplementedError

    @abstractmethod
    def to_8_bits(self, images: Tensor, clean: Tensor) -> Tensor:
        """The images rounded to whole levels, still inside the ball. `clean` must be at whole levels."""

    def per_value(self, values: int) -> float:
        """How far each of an image's values moves in an even change of length 1."""
        return 1.0

    def is_finer_than_a_level(self, values: int) -> bool:
        """Whether an image of this many values typically changes by less than bf16 can resolve."""
        return self.eps * self.per_value(values) * LEVELS < 1 - 1e-6

    def for_8_bits(self) -> "Threat":
        """The part of this threat that a saved file can hold."""
        require(
            self.eps == 0 or self.eps * LEVELS > 1 - 1e-6,
            f"No change within eps = {self.label} survives rounding to 8 bits, so saved images would equal the clean "
            "ones. Use at least 1/255, or `evaluate`, which does not round.",
        )
        return self

    @property
    def label(self) -> str:
        levels = Fraction(self.eps * LEVELS).limit_denominator(10)
        in_levels = 0 < self.eps < 1 and abs(levels / LEVELS - self.eps) < 1e-12 and round(self.eps, 4) != self.eps
        return f"{float(levels):g}/255" if in_levels else f"{self.eps:g}"


@dataclass(frozen=True)
class Linf(Threat):
    """No value changes by more than eps."""

    norm: ClassVar[str] = "linf"

    def __post_init__(self) -> None:
        require(self.eps <= 1, f"eps = {self.eps:g} is more than the whole pixel range. Did you mean {self.eps:g}/255?")

    def distance(self, images: Tensor, clean: Tensor) -> Tensor:
        return norms(images - clean, math.inf)

    def shorten(self, change: Tensor) -> Tensor:
        return change.clamp_(-self.eps, self.eps)

    def direction(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def sample(self, clean: Tensor, rng: Rng) -> Tensor:
        return rng.uniform(*clean.shape[1:]).to(clean.dtype).mul_(2 * self.eps).sub_(self.eps)

    def for_8_bits(self) -> "Linf":
        super().for_8_bits()
        return Linf(math.floor(self.eps * LEVELS + 1e-6) / LEVELS)

    def to_8_bits(self, images: Tensor, clean: Tensor) -> Tensor:
        return to_levels(self.for_8_bits().project(images, clean))


@dataclass(frozen=True)
class L2(Threat):
    """The change has a Euclidean length of at most eps."""

    norm: ClassVar[str] = "l2"

    def __post_init__(self) -> None:
        require(self.eps <= _LONGEST_L2, f"eps = {self.eps:g} is more than the L2 distance between any two images.")

    def distance(self, images: Tensor, clean: Tensor) -> Tensor:
        return norms(images - clean, 2)

    def shorten(self, change: Tensor) -> Tensor:
        return change.mul_(per_image((self.eps / norms(change, 2).clamp_min(1e-20)).clamp_max(1)))

    def direction(self, gradient: Tensor) -> Tensor:
        return normalised(normalised(gradient, math.inf), 2)  # squares of a tiny gradient would underflow

    def sample(self, clean: Tensor, rng: Rng) -> Tensor:
        heading = normalised(rng.at("heading").normal(*clean.shape[1:]).to(clean.dtype), 2)
        return heading * per_image(rng.at("radius").uniform().to(clean.dtype) * self.eps)

    def per_value(self, values: int) -> float:
        return 1 / math.sqrt(values)

    def to_8_bits(self, images: Tensor, clean: Tensor) -> Tensor:
        # Rounding may lengthen a small change or erase it, so look for the largest multiple that still fits.
        change = images - clean

        def rounded(scale: Tensor) -> Tensor:
            return to_levels((clean + per_image(scale) * change).clamp_(0, 1))

        largest = 1 + 1 / (LEVELS * norms(change, math.inf).clamp_min(1e-6))
        return rounded(_bisect(lambda scale: self.distance(rounded(scale), clean) <= self.eps, largest))


@dataclass(frozen=True)
class L0(Threat):
    """At most eps values change, by any amount. Each channel of a pixel is one value."""

    norm: ClassVar[str] = "l0"

    def __post_init__(self) -> None:
        require(self.eps == int(self.eps), f"Under l0, eps is the number of values that may change, not {self.eps:g}.")

    def distance(self, images: Tensor, clean: Tensor) -> Tensor:
        return (images != clean).flatten(1).sum(1).to(images.dtype)

    def shorten(self, change: Tensor) -> Tensor:
        flat = change.flatten(1)
        largest = flat.abs().topk(min(int(self.eps), flat.shape[1])).indices
        return torch.zeros_like(flat).scatter(1, largest, flat.gather(1, largest)).view_as(change)

    def to_8_bits(self, images: Tensor, clean: Tensor) -> Tensor:
        return to_levels(self.project(images, clean))


def _bisect(fits: Callable[[Tensor], Tensor], high: Tensor) -> Tensor:
    low = torch.zeros_like(high)
    for _ in range(16):
        middle = (low + high) / 2
        ok = fits(middle)
        low, high = middle.where(ok, low), high.where(ok, middle)
    return low


def to_levels(images: Tensor) -> Tensor:
    return from_levels((images * LEVELS).round_())


def from_levels(levels: Tensor) -> Tensor:
    """Floats from 0 to 255, scaled in place. Given a plain number, CUDA would multiply by its rounded reciprocal."""
    return levels.div_(levels.new_full((), LEVELS))


THREATS: dict[str, Callable[[float], Threat]] = {"linf": Linf, "l2": L2, "l0": L0}


def parse_threat(eps: Amount | None, norm: str, linf_default: float = 8 / 255) -> Threat:
    spelled = str(norm).lower().replace("-", "").replace("_", "").strip()
    name = spelled if spelled.startswith("l") else f"l{spelled}"
    if name not in THREATS:
        raise unknown("norm", norm, THREATS)
    require(eps is not None or name == "linf", f"Give --eps for {name}: a fitting budget depends on the images' size.")
    return THREATS[name](linf_default if eps is None else parse_amount(eps, "eps"))
