"""The L1 ball, intersected with [0, 1] as by Croce and Hein (2021)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from epsball.core.batch import normalised, norms, per_image
from epsball.core.rng import Rng
from epsball.core.threats.l0 import L0
from epsball.core.threats.norm import Norm, room_along, shrunk
from epsball.core.threats.threat import Proposal


@dataclass(frozen=True)
class L1(Norm):
    """The sizes of all changes add up to at most eps."""

    takes_small_steps = False

    def distance(self, images: Tensor, clean: Tensor) -> Tensor:
        return norms(images - clean, 1)

    def shorten(self, change: Tensor) -> Tensor:
        return shrunk(change, change.abs(), change.new_full((len(change),), self.eps))

    def project(self, images: Tensor, clean: Tensor) -> Tensor:
        """It stays a little inside, since many roundings add up in the distance."""
        return self.project_to(images, clean, clean.new_full((len(clean),), self.eps * (1 - 1e-5)))

    def project_to(self, images: Tensor, clean: Tensor, radii: Tensor) -> Tensor:
        change = images - clean
        return shrunk(change, room_along(change, clean), radii).add_(clean).clamp_(0, 1)

    def step_like(self, change: Tensor, gradient: Tensor, mean_square: Tensor) -> Tensor:
        """All values move, and the projection then picks the few that stay."""
        return normalised(gradient, torch.inf).mul_(per_image(2 * norms(change, torch.inf)))

    def _shortest_step(self, gradient: Tensor, room: Tensor, gain: Tensor) -> Tensor:
        """The steepest values go to the edge of the range, one after another."""
        slopes, order = gradient.flatten(1).abs().sort(1, descending=True)
        rooms = room.flatten(1).gather(1, order)
        gains = slopes * rooms
        missing = (gain[:, None] - (gains.cumsum(1) - gains)).clamp_min(0)
        moves = torch.minimum(missing / slopes.clamp_min(1e-20), rooms)
        return torch.empty_like(moves).scatter_(1, order, moves).view(gradient.shape) * gradient.sign()

    def per_value(self, images: Tensor) -> float:
        return 1 / images.shape[1:].numel()

    def tolerance(self, images: Tensor) -> float:
        """Each changed value is rounded on its own."""
        return 1e-5 * self.eps + 1e-6 + 1e-8 * images.shape[1:].numel()

    def square_start(self, clean: Tensor, rng: Rng) -> Tensor:
        return self.project(clean + self._sparse().square_start(clean, rng), clean) - clean

    def square_proposal(self, images: Tensor, clean: Tensor, side: int, rng: Rng, may_skip: bool) -> Proposal:
        """The corners of this ball are sparse, so it takes Sparse-RS's proposals."""
        return None, self.project(self._sparse().square_proposal(images, clean, side, rng, may_skip)[1], clean)

    def _sparse(self) -> L0:
        """A random extreme is half the range away on average."""
        return L0(int(2 * self.eps) + 1)
