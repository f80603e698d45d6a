"""Two ways of moving along the decision boundary towards the clean image. Both are our own."""

from dataclasses import dataclass

import torch
from torch import Tensor

from epsball.attacks.problem import Problem
from epsball.attacks.searches.minimising.base import Minimising, Nearest, cosine, dot, norm_of
from epsball.core.batch import normalised, per_image
from epsball.core.threats import L0, L1

_LEAST_GROWTH, _MOST_GROWTH = 0.7, 1.5
"""Of the radius, in one step."""
_OVERSHOOT = 0.02
"""It keeps the long early steps on the adversarial side, where they count."""
_AIM = 1.2
"""The margin that a walk heads for, as a multiple of the least that counts."""
_MOMENTUM, _SQUARE_MEMORY = 0.5, 0.9
_FOCUS = 0.3
_BLIND_START = 0.01

_MEMORY = 0.9
_GROWTH_UNTIL_FOOLED = 1.3
_COUNT_RATE = 0.2


def linearised_start(problem: Problem, least_margin: Tensor) -> Tensor:
    """The nearest adversarial point if the model is linear. Where its gradient is zero, a little noise."""
    clean = problem.clean
    value = problem.gradient(clean, "first")
    change = norm_of(problem).shortest_step(clean, value.gradient, (_AIM * least_margin - 1.0002 * value.loss).relu())
    is_flat = per_image(change.flatten(1).abs().amax(1) == 0)
    noise = problem.rng.at("start").signs(*clean.shape[1:]).to(clean.dtype)
    return change.addcmul_(noise, is_flat, value=_BLIND_START).add_(clean).clamp_(0, 1)


@dataclass
class WalkState(Nearest):
    mean: Tensor
    square: Tensor
    """Running means of the normalised gradient and its square. On a ridge, single gradients point to either side."""


@dataclass(frozen=True)
class BoundaryWalk(Minimising[WalkState]):
    """Projected ascent in a ball whose radius follows the boundary by Newton's method.

    Steps are shares of the change itself, so no scale needs tuning. Where distances are counts, it walks in the L1
    ball, and lets large changes grow at the cost of small ones.
    """

    start: Nearest

    def init(self, problem: Problem) -> WalkState:
        start = self.start
        return WalkState(**vars(start), mean=torch.zeros_like(start.point), square=torch.zeros_like(start.point))

    def step(self, state: WalkState, problem: Problem, index: int) -> WalkState:
        value, _ = state.visit(problem, index)
        progress = (index + 1) / self.steps
        heat = cosine(1, 0.01, progress) ** 2
        ball, focus = norm_of(problem), 1.0
        if ball.is_count:
            ball, focus = L1(0), 1 + _FOCUS * min(2 * progress, 1)

        change = state.point - problem.clean
        gain_by_doubling = dot(value.gradient, change).clamp_min(1e-20)
        growth = 1 + (_AIM * state.least_margin - value.margin) / gain_by_doubling
        growth = growth.clamp(_LEAST_GROWTH, _MOST_GROWTH) + _OVERSHOOT * heat
        gradient = normalised(value.gradient, 2)
        state.mean.lerp_(gradient, 1 - _MOMENTUM if index else 1)
        state.square.lerp_(gradient.square_(), 1 - _SQUARE_MEMORY if index else 1)
        step = ball.step_like(change, state.mean, state.square).mul_(heat)
        moved = step.addcmul_(change, per_image(growth.clamp_min(1) * focus))
        state.point = ball.project_to(moved.add_(problem.clean), problem.clean, ball.length(change) * growth)
        return state


@dataclass
class SwapState(Nearest):
    evidence: Tensor
    """For each value, a fading sum of its gradients."""
    count: Tensor


@dataclass(frozen=True)
class SwapWalk(Minimising[SwapState]):
    """Changes only the places with most evidence, and one fewer of them each time that it fools the model."""

    start: Nearest
    boldness: float
    """How far a value moves for its evidence. Some models fall to extremes, and others to moderate changes."""

    def init(self, problem: Problem) -> SwapState:
        change = self.start.point - problem.clean
        return SwapState(**vars(self.start), evidence=change / self.boldness, count=norm_of(problem).length(change))

    def step(self, state: SwapState, problem: Problem, index: int) -> SwapState:
        norm, clean = problem.threat, problem.clean
        assert isinstance(norm, L0)
        value, is_adversarial = state.visit(problem, index)
        was_fooled = state.distance.isfinite()
        rate = _COUNT_RATE * cosine(1, 0.01, (index + 1) / self.steps)
        fewer = torch.minimum(state.count - 1, state.count * (1 - rate))
        more = torch.minimum(state.count * (1 + rate / 2) + 0.2, state.distance - 1)
        more = more.where(was_fooled, state.count * _GROWTH_UNTIL_FOOLED + 1)
        state.count = fewer.where(is_adversarial, more).clamp(1, clean.shape[1:].numel())

        state.evidence.mul_(per_image(torch.where(was_fooled, _MEMORY, 1.05)))
        state.evidence.add_(normalised(value.gradient, torch.inf), alpha=0.5)
        change = clean.add(state.evidence, alpha=self.boldness).clamp_(0, 1).sub_(clean)
        state.point = norm.only_best(change, state.evidence * change, state.count).add_(clean).clamp_(0, 1)
        return state
