"""Targeted FAB (Croce and Hein, 2020): walks along the decision boundary towards the clean image."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from epsball.attacks.driver import Search, SearchState
from epsball.attacks.problem import Problem
from epsball.core.batch import norms, overwrite, per_image, reads_at_once
from epsball.core.threats import Threat

_ALPHA_MAX = 0.1
"""The most that a step is biased towards the clean image."""
_ETA = 1.05
"""Each step overshoots the boundary."""
_BETA = 0.9
"""The backward step from an adversarial point."""
_MOST_NEWTON_STEPS, _BLIND_NEWTON_STEPS = 30, 12

_Motion = tuple[Tensor, Tensor, Tensor]
"""Each value's velocity in the shortest step, its gain per unit of time, and its time to the edge of [0, 1]."""

_MOTIONS: dict[str, tuple[float, Callable[[Tensor, Tensor, Tensor], _Motion]]] = {
    "linf": (torch.inf, lambda gradient, sign, room: (sign, gradient.abs(), room)),
    "l2": (2, lambda gradient, sign, room: (gradient, gradient.square(), room / gradient.abs().clamp_min(1e-20))),
}
"""With the order of each norm."""


@dataclass
class FabState(SearchState):
    """`images` is the nearest adversarial point so far inside the ball, or the clean image."""

    point: Tensor
    """Where the walk is, which may be outside the ball."""
    distance: Tensor


@dataclass(frozen=True)
class Fab(Search[FabState]):
    """Projects onto the linearised boundary, with a bias towards the clean image (Croce and Hein, 2020).

    It needs a loss that is zero on the boundary, such as `Margin`. Unlike the paper, it projects without a sort, and
    keeps only points inside the ball.
    """

    steps: int = 100

    minimises_distance = True

    def fits(self, threat: Threat) -> bool:
        return threat.norm in _MOTIONS

    def init(self, problem: Problem) -> FabState:
        clean = problem.clean
        distance = clean.new_full((len(clean),), problem.threat.eps)
        return FabState(clean.clone(), problem.unknown_margin(), point=clean, distance=distance)

    def step(self, state: FabState, problem: Problem, index: int) -> FabState:
        clean, here, threat = problem.clean, state.point, problem.threat
        value = problem.gradient(here, index)
        from_here, here_length = shortest_step(here, value.gradient, -value.loss, threat)
        gain_from_clean = (value.gradient * (here - clean)).flatten(1).sum(1) - value.loss
        from_clean, clean_length = shortest_step(clean, value.gradient, gain_from_clean, threat)
        alpha = per_image((here_length / (here_length + clean_length).clamp_min(1e-8)).clamp_max(_ALPHA_MAX))
        point = here.add(from_here, alpha=_ETA).lerp_(clean.add(from_clean, alpha=_ETA), alpha).clamp_(0, 1)

        margin = problem.query(point, "check", index).margin
        distance = threat.distance(point, clean)
        nearer = (margin > 0) & (distance <= state.distance)
        overwrite(state.images, point, nearer)
        return FabState(
            state.images,
            margin.where(nearer, state.margin),
            point=clean.lerp(point, per_image(torch.where(margin > 0, _BETA, 1.0).to(point.dtype))),
            distance=distance.where(nearer, state.distance),
        )


def shortest_step(images: Tensor, gradient: Tensor, gain: Tensor, threat: Threat) -> tuple[Tensor, Tensor]:
    """The shortest change inside [0, 1] whose product with `gradient` is `gain`, or that comes nearest; and its length.

    Every value moves its useful way at its own speed, for one common `time` or until it meets the edge of the range.
    The gain is concave in that time, so Newton's method climbs to it.
    """
    scale = norms(gradient, torch.inf).clamp_min(torch.finfo(gradient.dtype).tiny)
    gradient = gradient * per_image(gain.sign() / scale)
    wanted = (gain.abs() / scale).clamp_max(gradient[0].numel())
    sign = gradient.sign()
    order, motion = _MOTIONS[threat.norm]
    velocity, gain_per_time, time_to_edge = motion(gradient, sign, (0.5 - images).mul_(sign).add_(0.5))

    time = wanted / gain_per_time.flatten(1).sum(1).clamp_min(1e-20)
    looks = reads_at_once(images)
    for _ in range(_MOST_NEWTON_STEPS if looks else _BLIND_NEWTON_STEPS):
        time_moving = time_to_edge.clamp_max(per_image(time))
        missing = wanted - (time_moving * gain_per_time).flatten(1).sum(1)
        if looks and not (missing > 1e-4 * wanted).any():
            break
        rate = (time_to_edge - time_moving).sign_().mul_(gain_per_time).flatten(1).sum(1)
        unfinished = (missing > 1e-4 * wanted) & (rate > 0)
        if looks and not unfinished.any():
            break
        time = (time + missing / rate).where(unfinished, time)
    change = time_moving.mul_(velocity)
    return change, norms(change, order)
