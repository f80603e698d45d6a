"""Natural evolution strategies (Ilyas et al., 2018): ascent on a gradient estimated from scores alone."""

from dataclasses import dataclass

import torch
from torch import Tensor

from epsball.attacks.problem import Problem
from epsball.attacks.rules import Rule
from epsball.attacks.rules.momentum import Momentum
from epsball.attacks.searches.ascent import Ascent, AscentState
from epsball.core.batch import per_image
from epsball.core.grammar import within


@dataclass(frozen=True)
class Nes(Ascent):
    """Estimates the gradient from antithetic pairs of Gaussian probes (Ilyas et al., 2018).

    A step costs two queries for each pair, and one to see where it led. Ours has momentum and a wide spread, and as
    a base it takes the margin loss.
    """

    steps: int = 100
    rules: tuple[Rule, ...] = (Momentum(0.9),)
    pairs: int = within("[1, inf)", 25)
    sigma: float = within("(0, inf)", 0.01)
    """The spread of the probes. It is wide enough to get through a model's 8-bit rounding."""

    needs = "scores"
    stops_early = True

    @property
    def evaluations_per_step(self) -> int:
        return super().evaluations_per_step + 2 * self.pairs

    def step(self, state: AscentState, problem: Problem, index: int) -> AscentState:
        state = super().step(state, problem, index)
        state.margin = problem.query(state.images, index).margin
        return state

    def gradient(self, images: Tensor, problem: Problem, index: int) -> Tensor:
        estimate = torch.zeros_like(images)
        for pair in range(self.pairs):
            probe = problem.rng.at("probe", index, pair).normal(*images.shape[1:]).to(images.dtype)
            ahead = problem.query(images.add(probe, alpha=self.sigma).clamp_(0, 1), index, pair)
            behind = problem.query(images.add(probe, alpha=-self.sigma).clamp_(0, 1), index, pair)
            estimate.addcmul_(probe, per_image(ahead.loss - behind.loss))
        return estimate
