"""Threats that can also say how small a change may be, which is what a minimising search asks."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from epsball.core.batch import norms, per_image, reads_at_once
from epsball.core.threats.threat import Threat

_MOST_NEWTON_STEPS, _BLIND_NEWTON_STEPS = 30, 12
_BISECTIONS = 10


@dataclass(frozen=True)
class Norm(Threat):
    """A threat whose ball can have another radius for each image."""

    is_count: ClassVar[bool] = False
    """Whether distances are whole numbers."""

    @abstractmethod
    def project_to(self, images: Tensor, clean: Tensor, radii: Tensor) -> Tensor:
        """The images, moved into [0, 1] and to within each one's radius."""

    @abstractmethod
    def _shortest_step(self, gradient: Tensor, room: Tensor, gain: Tensor) -> Tensor:
        """Given a positive gain, a gradient that is at most 1, and how far each value can move along it."""

    def shortest_step(self, images: Tensor, gradient: Tensor, gain: Tensor) -> Tensor:
        """The shortest change inside [0, 1] whose product with `gradient` is `gain`, or that comes nearest."""
        scale = norms(gradient, torch.inf).clamp_min(torch.finfo(gradient.dtype).tiny)
        gradient = gradient * per_image(gain.sign() / scale)
        wanted = (gain.abs() / scale).clamp_max(gradient.shape[1:].numel())
        return self._shortest_step(gradient, room_along(gradient, images), wanted)

    def step_like(self, change: Tensor, gradient: Tensor, mean_square: Tensor) -> Tensor:
        """A step along a running mean of gradients that is long enough to turn the change right round."""
        return self.direction(gradient) * per_image(self.length(change))

    def proximal(self, change: Tensor, strength: Tensor) -> Tensor:
        """The x that minimises |x - change|² / 2 plus each image's `strength` times the length of x.

        The default is L1's. It also stands in for counts, whose own leaves a search stuck with its first values.
        """
        return (change.abs() - per_image(strength)).relu_().copysign_(change)

    def length(self, change: Tensor) -> Tensor:
        return self.distance(change, change.new_zeros(()))

    def unbounded(self, example: Tensor) -> Self:
        """With a ball that holds every image of this shape."""
        return replace(self, eps=float(self.length(torch.ones_like(example[:1]))))


def room_along(direction: Tensor, images: Tensor) -> Tensor:
    """How far each value can move the way of its sign in `direction` before it leaves [0, 1]."""
    return (0.5 - images).mul_(direction.sign()).add_(0.5)


def shrunk(change: Tensor, room: Tensor, totals: Tensor) -> Tensor:
    """Takes one amount off every value's size, and caps it at its room, so that they add up to `totals` at most."""
    sizes = change.abs()

    def left(amount: Tensor) -> Tensor:
        return torch.minimum((sizes - per_image(amount)).relu_(), room)

    low, high = torch.zeros_like(totals), norms(sizes, torch.inf)
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        fits = left(middle).flatten(1).sum(1) <= totals
        low, high = low.where(fits, middle), middle.where(fits, high)
    # The total is linear along the line between the two ends, so the rest of the way needs no search.
    inside, outside = left(high), left(low)
    least, most = inside.flatten(1).sum(1), outside.flatten(1).sum(1)
    share = ((totals - least) / (most - least).clamp_min(1e-20)).clamp(0, 1)
    return inside.lerp_(outside, per_image(share)).copysign_(change)


def time_moving(gain_per_time: Tensor, time_to_edge: Tensor, gain: Tensor) -> Tensor:
    """For how long each value moves, if all move for one common time or until they meet the edge of the range.

    The gain is concave in that time, so Newton's method climbs to it.
    """
    time = gain / gain_per_time.flatten(1).sum(1).clamp_min(1e-20)
    looks = reads_at_once(gain)
    for _ in range(_MOST_NEWTON_STEPS if looks else _BLIND_NEWTON_STEPS):
        moving = time_to_edge.clamp_max(per_image(time))
        missing = gain - (moving * gain_per_time).flatten(1).sum(1)
        if looks and not (missing > 1e-4 * gain).any():
            break
        rate = (time_to_edge - moving).sign_().mul_(gain_per_time).flatten(1).sum(1)
        unfinished = (missing > 1e-4 * gain) & (rate > 0)
        if looks and not unfinished.any():
            break
        time = (time + missing / rate).where(unfinished, time)
    return moving
