"""RayS (Chen and Gu, 2020), which searches the corners of the L-infinity ball."""

import math
from dataclasses import dataclass
from itertools import cycle

import torch
from torch import Tensor

from epsball.attacks.searches.labels.base import Asking, LabelSearch, Seeker
from epsball.core.threats import Linf, Threat

_TOLERANCE = 0.01
"""The share of the radius that a new corner must save. Smaller gains do not pay for their bisection."""


@dataclass(frozen=True)
class Rays(LabelSearch):
    """Flips the signs of ever smaller blocks of values, and keeps each flip that lets the ball shrink.

    Unlike Chen and Gu (2020), it looks for the new radius downwards from the old one, which takes fewer queries.
    """

    def fits(self, threat: Threat) -> bool:
        return isinstance(threat, Linf)

    def search(self, seeker: Seeker, priors: Tensor, others: Tensor) -> Asking[None]:
        up = torch.ones_like(seeker.clean)
        corners = priors.sign() if len(priors) else torch.cat([up, -up, seeker.noise(1, *up.shape[1:]).sign()])
        yield from seeker.start(corners, others, 4 * _TOLERANCE, first_radius=0.03)
        if seeker.distance == math.inf:
            return
        for corner in corners.split(1):
            yield from _try(seeker, corner)
        signs = up.copysign(seeker.change)
        for depth in cycle(range(1, math.ceil(math.log2(up.numel())) + 1)):
            size = math.ceil(up.numel() / 2**depth)
            for start in range(0, up.numel(), size):
                flipped = signs.clone()
                flipped.view(-1)[start : start + size].neg_()
                if (yield from _try(seeker, flipped)):
                    signs = flipped


def _try(seeker: Seeker, corner: Tensor) -> Asking[bool]:
    change = (1 - _TOLERANCE) * seeker.distance * corner
    if is_better := (yield from seeker.fools(change)):
        yield from seeker.shrink(change, 2 * _TOLERANCE, first_cut=2 * _TOLERANCE)
    return is_better
