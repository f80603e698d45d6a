"""FMN (Pintor et al., 2021), the fast minimum-norm attack."""

from dataclasses import dataclass

import torch
from torch import Tensor

from epsball.attacks.problem import Problem
from epsball.attacks.searches.minimising.base import Minimising, Nearest, clean_scores, cosine, norm_of, scaled_to
from epsball.core.grammar import within


@dataclass
class FmnState(Nearest):
    radius: Tensor


@dataclass(frozen=True)
class Fmn(Minimising[FmnState]):
    """Projected ascent in a ball that follows the decision boundary ever more closely (Pintor et al., 2021).

    Its first guesses at that boundary take the range of pixels into account, which the paper's do not.
    """

    steps: int = 300
    learning_rate: float | None = within("(0, inf)", None)
    """The Euclidean length of the first step, which falls to a hundredth. Default: 10 under linf, and otherwise 1."""
    gamma: float = within("(0, 1)", 0.05)
    """The share by which the radius changes at first."""

    def init(self, problem: Problem) -> FmnState:
        start = Nearest.at(problem.clean, problem, clean_scores(problem))
        return FmnState(**vars(start), radius=torch.zeros_like(start.margin))

    def step(self, state: FmnState, problem: Problem, index: int) -> FmnState:
        norm, progress = norm_of(problem), index / self.steps
        value, is_adversarial = state.visit(problem, index)
        amount = state.radius * cosine(self.gamma, 0.001, progress)
        amount = amount.floor().clamp_min(1) if norm.is_count else amount
        smaller, larger = torch.minimum(state.radius - amount, state.distance), state.radius + amount
        if not norm.is_count and not state.distance.isfinite().all():
            to_boundary = norm.shortest_step(state.point, value.gradient, state.least_margin - value.margin)
            guess = norm.distance(state.point, problem.clean) + norm.length(to_boundary)
            larger = larger.where(state.distance.isfinite(), guess)
        state.radius = smaller.where(is_adversarial, larger).clamp_min(0)

        first = self.learning_rate or (10 if norm.steps_by_sign else 1)
        step = scaled_to(value.gradient, torch.full_like(state.radius, cosine(first, first / 100, progress)))
        state.point = norm.project_to(state.point + step, problem.clean, state.radius)
        return state
