"""Natural evolution strategies (Ilyas et al., 2018): ascent on a gradient estimated from scores alone."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from epsball.attacks.problem import Problem
from epsball.attacks.rules import Momentum, Rule
from epsball.attacks.searches.ascent import Ascent, AscentState
from epsball.models.capabilities import Access
from epsball.runtime.messages import require


@dataclass(frozen=True)
class Nes(Ascent):
    """A step costs two queries for each of `pairs` opposite directions, and one to see where it led."""

    steps: int = 100
    rules: tuple[Rule, ...] = (Momentum(0.9),)
    pairs: int = 25
    sigma: float = 0.01
    """The spread of the probes. It is wide enough to get through a model's 8-bit rounding."""

    needs: ClassVar[Access] = "scores"
    needs_exact_scores: ClassVar[bool] = True
    stops_early: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.pairs >= 1 and self.sigma > 0, "nes needs at least 1 pair, and a sigma above 0.")

    @property
    def readings(self) -> int:
        return super().readings + 2 * self.pairs

    def step(self, state: AscentState, problem: Problem, index: int) -> AscentState:
        state = super().step(state, problem, index)
        state.margin = problem.query(state.images, index).margin
        return state

    def slope(self, images: Tensor, problem: Problem, index: int) -> Tensor:
        estimate = torch.zeros_like(images)
        for pair in range(self.pairs):
            probe = problem.rng.at("probe", index, pair).normal(*images.shape[1:]).to(images.dtype)
            ahead, behind = (
                problem.query(images.add(probe, alpha=way * self.sigma).clamp_(0, 1), index, pair).loss
                for way in (1, -1)
            )
            estimate.addcmul_(probe, (ahead - behind).view(-1, 1, 1, 1))
        return estimate
