"""The L2 ball, and how the Square attack (Andriushchenko et al., 2020) samples in it."""

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from epsball.core.batch import normalised, norms, per_image, square_window
from epsball.core.rng import Rng
from epsball.core.threats.norm import Norm, time_moving
from epsball.core.threats.threat import Proposal
from epsball.runtime.messages import require

_LONGEST = 10_000
"""Past the diagonal of the largest image. Far beyond it, squares overflow."""


@dataclass(frozen=True)
class L2(Norm):
    """The change has a Euclidean length of at most eps."""

    rounding_slack = 0.0

    def __post_init__(self) -> None:
        require(self.eps <= _LONGEST, f"eps = {self.eps:g} is more than the L2 distance between any two images.")

    def distance(self, images: Tensor, clean: Tensor) -> Tensor:
        return norms(images - clean, 2)

    def shorten(self, change: Tensor) -> Tensor:
        return change.mul_(per_image((self.eps / norms(change, 2).clamp_min(1e-20)).clamp_max(1)))

    def project_to(self, images: Tensor, clean: Tensor, radii: Tensor) -> Tensor:
        change = images.clamp(0, 1) - clean
        return clean.addcmul(change, per_image((radii / norms(change, 2).clamp_min(1e-20)).clamp_max(1))).clamp_(0, 1)

    def proximal(self, change: Tensor, strength: Tensor) -> Tensor:
        return change * per_image((1 - strength / norms(change, 2).clamp_min(1e-20)).clamp_min(0))

    def _shortest_step(self, gradient: Tensor, room: Tensor, gain: Tensor) -> Tensor:
        """Each value moves at a speed in proportion to its gradient."""
        return time_moving(gradient.square(), room / gradient.abs().clamp_min(1e-20), gain).mul_(gradient)

    def tolerance(self, images: Tensor) -> float:
        """A sum of many equal squares drifts in fp32, by 0.01% at 224 x 224 pixels."""
        return super().tolerance(images) + 3e-6 * self.eps / self.per_value(images)

    def direction(self, gradient: Tensor) -> Tensor:
        return normalised(normalised(gradient, math.inf), 2)  # squares of a tiny gradient would underflow

    def sample(self, clean: Tensor, rng: Rng) -> Tensor:
        heading = normalised(rng.at("heading").normal(*clean.shape[1:]).to(clean.dtype), 2)
        return heading * per_image(rng.at("radius").uniform().to(clean.dtype) * self.eps)

    def per_value(self, images: Tensor) -> float:
        return 1 / math.sqrt(images.shape[1:].numel())

    def square_start(self, clean: Tensor, rng: Rng) -> Tensor:
        """A grid of bumps with random signs, five along the shorter side."""
        count, channels, height, width = clean.shape
        side = max(min(height, width) // 5, 1)
        rows, spare_rows = divmod(height, side)
        columns, spare_columns = divmod(width, side)
        bumps = _random_bumps(side, rng.at("turn").uniform(1, rows, columns), clean)
        tiles = bumps * rng.signs(channels, rows, columns, 1, 1)
        grid = tiles.transpose(3, 4).reshape(count, channels, rows * side, columns * side)
        margins = (spare_columns // 2, (spare_columns + 1) // 2, spare_rows // 2, (spare_rows + 1) // 2)
        return self.eps * normalised(torch.nn.functional.pad(grid, margins), 2)

    def square_proposal(self, images: Tensor, clean: Tensor, side: int, rng: Rng, may_skip: bool) -> Proposal:
        """Moves one square's share of the budget, and any that is unused, into a bump in another square."""
        channels = images.shape[1]
        side = min(max(side, 3) | 1, *images.shape[2:])
        draws = rng.uniform(5 + channels)
        filled, emptied = (square_window(images, side, corner) for corner in (draws[:, 0:2], draws[:, 2:4]))

        change = (images - clean).flatten(2)
        old = change.gather(2, filled)
        spent = change.square().sum(2, keepdim=True)
        change.scatter_(2, emptied, 0).scatter_(2, filled, 0)
        freed = spent - change.square().sum(2, keepdim=True)
        unused = (self.eps**2 - spent.sum(1, keepdim=True)).clamp_min(0) / channels

        bump = _random_bumps(side, draws[:, 4], images).flatten(1)[:, None] * (draws[:, 5:, None] - 0.5).sign()
        new = _unit(bump + _unit(old)) * (freed.clamp_min(0) + unused).sqrt()
        change = normalised(change.scatter_(2, filled, new).view_as(images), 2)
        return None, change.mul_(self.eps).add_(clean).clamp_(0, 1)


def _unit(windows: Tensor) -> Tensor:
    return torch.nn.functional.normalize(windows, dim=2)


def _random_bumps(side: int, draws: Tensor, like: Tensor) -> Tensor:
    """One bump for each uniform draw, half of them transposed."""
    bump = _bump(side, like.device).to(like)
    return torch.stack([bump, bump.T])[(draws < 0.5).long()]


@cache
def _bump(side: int, device: torch.device) -> Tensor:
    """The paper's eta: a peak above a pit, each falling away in rectangular rings."""

    def peak(rows: int) -> Tensor:
        ring = torch.maximum((torch.arange(rows)[:, None] - rows // 2).abs(), (torch.arange(side) - side // 2).abs())
        heights = torch.arange(side // 2 + 1, 0, -1).pow(-2.0).cumsum(0).flip(0)[ring]
        return heights / heights.square().sum().sqrt()

    both = torch.cat([peak(side // 2), -peak(side - side // 2)])
    return (both / both.square().sum().sqrt()).to(device)
