"""PDPGD (Matyasko and Chau, 2021): primal-dual proximal gradient descent."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from epsball.attacks.problem import Problem
from epsball.attacks.searches.adam import Adam
from epsball.attacks.searches.minimising.base import Minimising, Nearest, clean_scores, norm_of
from epsball.core.batch import norms, per_image
from epsball.core.grammar import within

_FIRST_WEIGHT = 0.01
_MOST_LOG_WEIGHT = math.log(1e6)
_DUAL_MEMORY = 0.9
_PROXIMAL_STEPS = 5


@dataclass
class PdpgdState(Nearest):
    adam: Adam
    log_weight: Tensor
    """The dual variable: what the norm counts against the loss."""
    mean_share: Tensor
    """A running mean of the norm's share of the two weights."""


@dataclass(frozen=True)
class Pdpgd(Minimising[PdpgdState]):
    """Proximal Adam on the loss plus a weighted norm, whose weight rises while the model is fooled."""

    steps: int = 500
    learning_rate: float = within("(0, inf)", 0.1)
    """It falls to a hundredth."""
    dual_rate: float = within("(0, inf)", 0.1)
    """It falls to a tenth."""

    def init(self, problem: Problem) -> PdpgdState:
        start = Nearest.at(problem.clean, problem, clean_scores(problem))
        log_weight = torch.full_like(start.margin, math.log(_FIRST_WEIGHT))
        return PdpgdState(
            **vars(start), adam=Adam.like(problem.clean), log_weight=log_weight, mean_share=log_weight.sigmoid()
        )

    def step(self, state: PdpgdState, problem: Problem, index: int) -> PdpgdState:
        norm, clean, progress = norm_of(problem), problem.clean, index / self.steps
        value, is_adversarial = state.visit(problem, index)
        of_softplus = value.gradient * per_image(-(-value.margin).sigmoid())
        mean, spread = state.adam.update(of_softplus, index + 1)
        step_size = self.learning_rate * 0.01**progress
        moved = state.point.addcdiv(mean, spread, value=-step_size).clamp_(0, 1).sub_(clean)

        # The proximal step in Adam's metric has no closed form (Melchior et al., 2019).
        largest = norms(spread, torch.inf)
        strength = step_size / largest * state.mean_share / (1 - state.mean_share)
        metric = spread.div_(per_image(largest))
        change = moved
        for _ in range(_PROXIMAL_STEPS):
            change = norm.proximal(change.lerp(moved, metric), strength).add_(clean).clamp_(0, 1).sub_(clean)
        state.point = change.add_(clean).clamp_(0, 1)

        state.log_weight += torch.where(is_adversarial, 1, -1) * self.dual_rate * (1 - 0.9 * progress)
        state.log_weight.clamp_(-_MOST_LOG_WEIGHT, _MOST_LOG_WEIGHT)
        state.mean_share.lerp_(state.log_weight.sigmoid(), 1 - _DUAL_MEMORY)
        return state
