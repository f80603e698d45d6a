"""Targeted FAB (Croce and Hein, 2020): walks along the decision boundary towards the clean image."""

from dataclasses import dataclass

import torch
from torch import Tensor

from epsball.attacks.driver import Search, SearchState
from epsball.attacks.problem import Problem
from epsball.attacks.searches.minimising.base import dot, norm_of
from epsball.core.batch import overwrite, per_image
from epsball.core.threats import Norm, Threat

_ALPHA_MAX = 0.1
"""The most that a step is biased towards the clean image."""
_ETA = 1.05
"""Each step overshoots the boundary."""
_BETA = 0.9
"""The backward step from an adversarial point."""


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
        return isinstance(threat, Norm) and not threat.is_count

    def init(self, problem: Problem) -> FabState:
        clean = problem.clean
        distance = clean.new_full((len(clean),), problem.threat.eps)
        return FabState(clean.clone(), problem.unknown_margin(), point=clean, distance=distance)

    def step(self, state: FabState, problem: Problem, index: int) -> FabState:
        clean, here, threat = problem.clean, state.point, norm_of(problem)
        value = problem.gradient(here, index)
        from_here = threat.shortest_step(here, value.gradient, -value.loss)
        gain_from_clean = dot(value.gradient, here - clean) - value.loss
        from_clean = threat.shortest_step(clean, value.gradient, gain_from_clean)
        here_length, clean_length = threat.length(from_here), threat.length(from_clean)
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
