"""DDN (Rony et al., 2019), which decouples the direction of an L2 change from its norm."""

from dataclasses import dataclass

import torch
from torch import Tensor

from epsball.attacks.problem import Problem
from epsball.attacks.searches.minimising.base import Minimising, Nearest, clean_scores, cosine, scaled_to
from epsball.core.grammar import within
from epsball.core.threats import L2, Threat


@dataclass
class DdnState(Nearest):
    radius: Tensor


@dataclass(frozen=True)
class Ddn(Minimising[DdnState]):
    """Steps along the gradient, onto a sphere that shrinks while the model is fooled and grows while it is not.

    Unlike in Rony et al. (2019), the steps are not rounded to 8 bits.
    """

    steps: int = 300
    gamma: float = within("(0, 1)", 0.05)
    """The share by which the radius changes."""

    def fits(self, threat: Threat) -> bool:
        return isinstance(threat, L2)

    def init(self, problem: Problem) -> DdnState:
        start = Nearest.at(problem.clean, problem, clean_scores(problem))
        return DdnState(**vars(start), radius=torch.ones_like(start.margin))

    def step(self, state: DdnState, problem: Problem, index: int) -> DdnState:
        value, is_adversarial = state.visit(problem, index)
        step_size = cosine(1, 0.01, index / self.steps)
        change = (state.point - problem.clean).add_(problem.threat.direction(value.gradient), alpha=step_size)
        state.radius = state.radius * torch.where(is_adversarial, 1 - self.gamma, 1 + self.gamma)
        state.radius.clamp_max_(change.shape[1:].numel() ** 0.5)
        state.point = scaled_to(change, state.radius).add_(problem.clean).clamp_(0, 1)
        return state
