"""L1-APGD (Croce and Hein, 2021): ascent on a share of the values, which follows the best point's own sparsity."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from epsball.attacks.driver import Search, SearchState
from epsball.attacks.problem import Problem
from epsball.core.batch import normalised, overwrite, per_image
from epsball.core.threats import L0, L1, Threat

_PHASES = ((0.0, 3), (0.3, 2), (0.6, 1))
"""The share of the steps after which the radius becomes this multiple of eps."""
_FIRST_SPARSITY = 0.2
_SHRINK = 1.5
_STILL_AS_DENSE = 0.95


@dataclass
class ApgdL1State(SearchState):
    """`images` is the clean image while the ball is larger than the budget."""

    point: Tensor
    gradient: Tensor
    best: Tensor
    best_gradient: Tensor
    best_loss: Tensor
    step_size: Tensor
    """As a share of the radius."""
    sparsity: Tensor


@dataclass(frozen=True)
class ApgdL1(Search[ApgdL1State]):
    """It starts in a ball three times as large, and ends in the budget's (Croce and Hein, 2021)."""

    steps: int = 100

    def fits(self, threat: Threat) -> bool:
        return isinstance(threat, L1)

    def steps_within(self, evaluations: int) -> int:
        return evaluations - 1

    def init(self, problem: Problem) -> ApgdL1State:
        noise = problem.rng.at("start").normal(*problem.clean.shape[1:]).to(problem.clean.dtype)
        return self._starting_at(problem.clean + noise, problem, 0)

    def step(self, state: ApgdL1State, problem: Problem, index: int) -> ApgdL1State:
        ball = self._ball(problem, index)
        if index and ball != self._ball(problem, index - 1):
            return self._starting_at(state.best, problem, index)
        if index and index % math.ceil(0.04 * self.steps) == 0:
            self._adapt(state, problem.clean)
        counts = (state.sparsity * problem.clean.shape[1:].numel()).ceil().clamp_min(1)
        direction = normalised(L0(0).only_best(state.gradient.sign(), state.gradient.abs(), counts), 1)
        state.point = ball.project(state.point.addcmul(direction, per_image(state.step_size * ball.eps)), problem.clean)
        value = problem.gradient(state.point, index)
        state.gradient = value.gradient
        best = (state.best, state.best_gradient, state.best_loss)
        overwrite(best, (state.point, value.gradient, value.loss), value.loss > state.best_loss)
        if ball == problem.threat:
            state.images, state.margin = state.point.clone(), value.margin
        return state

    def result(self, state: ApgdL1State) -> Tensor:
        return state.best

    def _ball(self, problem: Problem, index: int) -> L1:
        multiple = min(multiple for share, multiple in _PHASES if index >= int(share * self.steps))
        return L1(multiple * problem.threat.eps)

    def _starting_at(self, images: Tensor, problem: Problem, index: int) -> ApgdL1State:
        ball = self._ball(problem, index)
        point = ball.project(images, problem.clean)
        value = problem.gradient(point, "start", index)
        counted = (point.clone(), value.margin) if ball == problem.threat else (problem.clean, problem.unknown_margin())
        sparsity = _sparsity(point, problem.clean) if index else torch.full_like(value.loss, _FIRST_SPARSITY)
        best = (point.clone(), value.gradient.clone(), value.loss)
        return ApgdL1State(*counted, point, value.gradient, *best, torch.ones_like(value.loss), sparsity)

    @staticmethod
    def _adapt(state: ApgdL1State, clean: Tensor) -> None:
        """While the best point grows sparser, the search returns to it with long steps."""
        sparsity = _sparsity(state.best, clean)
        is_sparser = sparsity < _STILL_AS_DENSE * state.sparsity
        state.step_size = (state.step_size / _SHRINK).clamp_min(0.1).masked_fill(is_sparser, 1)
        state.sparsity = sparsity
        overwrite((state.point, state.gradient), (state.best, state.best_gradient), is_sparser)


def _sparsity(images: Tensor, clean: Tensor) -> Tensor:
    return L0(0).distance(images, clean) / (_SHRINK * clean.shape[1:].numel())
