"""Sigma-zero (Cinà et al., 2025), which descends on a smooth stand-in for the number of changed values."""

from dataclasses import dataclass

import torch
from torch import Tensor

from epsball.attacks.problem import Problem
from epsball.attacks.searches.adam import Adam
from epsball.attacks.searches.minimising.base import Minimising, Nearest, clean_scores, cosine
from epsball.core.batch import normalised, per_image
from epsball.core.grammar import within
from epsball.core.threats import L0, Threat

_THRESHOLD_RATE = 0.01
"""The paper's t."""


@dataclass
class SigmaZeroState(Nearest):
    adam: Adam
    threshold: Tensor
    """The paper's tau."""


@dataclass(frozen=True)
class SigmaZero(Minimising[SigmaZeroState]):
    """Adam on the margin plus the mean of x² / (x² + sigma), dropping changes below a threshold (Cinà et al., 2025).

    The threshold rises while the model is fooled, and falls while it is not. A whole pixel's x is its largest change.
    """

    steps: int = 1000
    learning_rate: float = within("(0, inf)", 1.0)
    sigma: float = within("(0, inf)", 0.001)
    threshold: float = within("[0, 1]", 0.3)

    def fits(self, threat: Threat) -> bool:
        return isinstance(threat, L0)

    def init(self, problem: Problem) -> SigmaZeroState:
        start = Nearest.at(problem.clean, problem, clean_scores(problem))
        threshold = torch.full_like(start.margin, self.threshold)
        return SigmaZeroState(**vars(start), adam=Adam.like(problem.clean), threshold=threshold)

    def step(self, state: SigmaZeroState, problem: Problem, index: int) -> SigmaZeroState:
        norm, clean = problem.threat, problem.clean
        assert isinstance(norm, L0)
        value, is_adversarial = state.visit(problem, index)
        change = state.point - clean
        of_count = change * (2 * self.sigma / change.shape[1:].numel()) / change.square().add_(self.sigma).square_()
        gradient = of_count.sub_(value.gradient * per_image(~is_adversarial))
        mean, spread = state.adam.update(normalised(gradient, torch.inf), index + 1)
        step_size = cosine(self.learning_rate, self.learning_rate / 10, index / self.steps)
        change = norm.grouped(state.point.addcdiv(mean, spread, value=-step_size).clamp_(0, 1).sub_(clean))

        state.threshold.add_(torch.where(is_adversarial, 1, -1) * _THRESHOLD_RATE * step_size).clamp_(0, 1)
        is_kept = change.abs().amax(1, keepdim=True) >= state.threshold[:, None, None]
        state.point = (change * is_kept).view(clean.shape).add_(clean).clamp_(0, 1)
        return state
