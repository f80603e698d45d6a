"""Targeted FAB (Croce and Hein, 2020): walks along the decision boundary towards the clean image."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from epsball.attacks.driver import Search, SearchState
from epsball.attacks.problem import Problem
from epsball.core.batch import norms, overwrite, per_image, reads_at_once

_MOST_PULL, _OVERSHOOT, _RETREAT = 0.1, 1.05, 0.9  # the paper's alpha_max, eta and beta
_MOST_NEWTON_STEPS, _BLIND_NEWTON_STEPS = 30, 12


@dataclass
class FabState(SearchState):
    """`images` is the nearest adversarial point so far inside the ball, or the clean image."""

    point: Tensor
    """Where the walk is, which may be outside the ball."""
    distance: Tensor


@dataclass(frozen=True)
class Fab(Search[FabState]):
    """It needs a loss that is zero on the boundary, such as `Margin`."""

    steps: int = 100

    needs_exact_scores: ClassVar[bool] = True
    minimises_distance: ClassVar[bool] = True

    def init(self, problem: Problem) -> FabState:
        clean = problem.clean
        return FabState(
            clean.clone(), problem.unknown_margin(), clean, clean.new_full((len(clean),), problem.threat.eps)
        )

    def step(self, state: FabState, problem: Problem, index: int) -> FabState:
        clean, here, norm = problem.clean, state.point, problem.threat.norm
        reading = problem.gradient(here, index)
        slope = reading.gradient
        from_here, here_length = shortest_step(here, slope, -reading.loss, norm)
        to_gain = (slope * (here - clean)).flatten(1).sum(1) - reading.loss
        from_clean, clean_length = shortest_step(clean, slope, to_gain, norm)
        pull = per_image((here_length / (here_length + clean_length).clamp_min(1e-8)).clamp_max(_MOST_PULL))
        point = here.add(from_here, alpha=_OVERSHOOT).lerp_(clean.add(from_clean, alpha=_OVERSHOOT), pull).clamp_(0, 1)

        margin, distance = problem.query(point, "check", index).margin, problem.threat.distance(point, clean)
        nearer = (margin > 0) & (distance <= state.distance)
        overwrite(state.images, point, nearer)
        point = clean.lerp(point, per_image(torch.where(margin > 0, _RETREAT, 1.0).to(point.dtype)))
        return FabState(state.images, margin.where(nearer, state.margin), point, distance.where(nearer, state.distance))


def shortest_step(images: Tensor, slope: Tensor, gain: Tensor, norm: str) -> tuple[Tensor, Tensor]:
    """The shortest change inside [0, 1] whose product with `slope` is `gain`, or that comes nearest; and its length.

    Every value moves its useful way until it meets the edge of the range: by one common `reach` under L-inf, and by
    `reach` times its slope under L2. The gain is concave in `reach`, so Newton's method climbs to it without a sort.
    """
    scale = norms(slope, torch.inf).clamp_min(torch.finfo(slope.dtype).tiny)
    slope = slope * per_image(gain.sign() / scale)
    way, steepness, wanted = slope.sign(), slope.abs(), (gain.abs() / scale).clamp_max(slope[0].numel())
    room = (0.5 - images).mul_(way).add_(0.5)
    weights, limits = (steepness, room) if norm == "linf" else (steepness.square(), room / steepness.clamp_min(1e-20))
    reach = wanted / weights.flatten(1).sum(1).clamp_min(1e-20)
    looks = reads_at_once(images)
    for _ in range(_MOST_NEWTON_STEPS if looks else _BLIND_NEWTON_STEPS):
        moved = limits.clamp_max(per_image(reach))
        missing = wanted - (moved * weights).flatten(1).sum(1)
        if looks and not (missing > 1e-4 * wanted).any():
            break
        rate = (limits - moved).sign_().mul_(weights).flatten(1).sum(1)
        unfinished = (missing > 1e-4 * wanted) & (rate > 0)
        if looks and not unfinished.any():
            break
        reach = (reach + missing / rate).where(unfinished, reach)
    change = moved.mul_(way if norm == "linf" else slope)
    return change, norms(change, torch.inf if norm == "linf" else 2)
