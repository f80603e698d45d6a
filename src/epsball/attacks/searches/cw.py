"""The L2 attack of Carlini and Wagner (2017), which looks for the smallest change that fools the model."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from epsball.attacks.driver import Search, SearchState
from epsball.attacks.problem import Problem
from epsball.core.batch import norms, overwrite, per_image
from epsball.runtime.messages import require

_ADAM_DECAYS = (0.9, 0.999)


@dataclass
class CarliniState(SearchState):
    """`images` is the nearest adversarial point so far, moved into the ball if it lies outside."""

    distance: Tensor
    angles: Tensor
    """The point being optimised is (tanh(angles) + 1) / 2, which cannot leave [0, 1]."""
    mean: Tensor
    square: Tensor
    weight: Tensor
    """The paper's c: what fooling the model counts against distance."""
    too_low: Tensor
    enough: Tensor
    succeeded: Tensor


@dataclass(frozen=True)
class CarliniWagner(Search[CarliniState]):
    """Runs Adam `rounds` times, with a binary search on each image's weight in between."""

    steps: int = 1200
    """In all rounds together."""
    rounds: int = 6
    learning_rate: float = 0.02
    confidence: float = 0.001
    """The margin of logits that counts as fooled."""

    norms: ClassVar[tuple[str, ...]] = ("l2",)
    stops_early: ClassVar[bool] = False
    needs_exact_scores: ClassVar[bool] = True
    minimises_distance: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.rounds >= 1 and self.learning_rate > 0, "cw needs at least 1 round, and a learning_rate above 0.")

    def init(self, problem: Problem) -> CarliniState:
        clean, never = problem.clean, -problem.unknown_margin()
        ones = torch.ones_like(never)
        return CarliniState(clean.clone(), -never, never, *_fresh(clean), ones, ones * 0, never, ones < 0)

    def step(self, state: CarliniState, problem: Problem, index: int) -> CarliniState:
        length = max(self.steps // self.rounds, min(self.steps, 10))
        age = index % length
        if index and not age:
            self._next_round(state, problem.clean)
        squashed = state.angles.tanh()
        point = (squashed + 1) / 2
        reading, change = problem.gradient(point, index), point - problem.clean
        fooled, distance = reading.margin > self.confidence, norms(change, 2)
        nearer = fooled & (distance < state.distance)
        overwrite(state.images, problem.project(point), nearer)
        state.distance = distance.where(nearer, state.distance)
        state.succeeded |= fooled

        slope = (2 * change - per_image(state.weight * ~fooled) * reading.gradient) * (1 - squashed.square()) / 2
        state.mean.lerp_(slope, 1 - _ADAM_DECAYS[0])
        state.square.lerp_(slope.square(), 1 - _ADAM_DECAYS[1])
        mean_bias, square_bias = (1 - decay ** (age + 1) for decay in _ADAM_DECAYS)
        rate = self.learning_rate * (1 - age / length)  # a falling rate settles on the boundary
        state.angles.addcdiv_(state.mean, (state.square / square_bias).sqrt_().add_(1e-8), value=-rate / mean_bias)
        return state

    @staticmethod
    def _next_round(state: CarliniState, clean: Tensor) -> None:
        state.enough = state.weight.where(state.succeeded, state.enough)
        state.too_low = state.too_low.where(state.succeeded, state.weight)
        between = torch.where(state.too_low > 0, (state.too_low * state.enough).sqrt(), state.enough / 10)
        state.weight = between.where(state.enough.isfinite(), state.weight * 10)
        state.angles, state.mean, state.square = _fresh(clean)
        state.succeeded = torch.zeros_like(state.succeeded)


def _fresh(clean: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    # Pure black and white start half a level inside the range, where tanh still has a slope.
    return (2 * clean - 1).clamp(-0.996, 0.996).atanh(), torch.zeros_like(clean), torch.zeros_like(clean)
