"""The L2 attack of Carlini and Wagner (2017), which looks for the smallest change that fools the model."""

from dataclasses import dataclass

import torch
from torch import Tensor

from epsball.attacks.driver import Search, SearchState
from epsball.attacks.problem import Problem
from epsball.attacks.searches.adam import Adam
from epsball.core.batch import norms, overwrite, per_image
from epsball.core.grammar import within
from epsball.core.threats import Threat


@dataclass
class CarliniState(SearchState):
    """`images` is the nearest adversarial point so far, moved into the ball if it lies outside."""

    distance: Tensor
    w: Tensor
    """The point being optimised is (tanh(w) + 1) / 2, which cannot leave [0, 1]."""
    adam: Adam
    constant: Tensor
    """The paper's c: what fooling the model counts against distance."""
    lower_bound: Tensor
    upper_bound: Tensor
    succeeded: Tensor
    """In this round."""


@dataclass(frozen=True)
class CarliniWagner(Search[CarliniState]):
    """Runs Adam `rounds` times, with a binary search on each image's constant in between (Carlini and Wagner, 2017).

    Unlike the paper's, the learning rate falls in each round, and the binary search is geometric.
    """

    steps: int = 1200
    """In all rounds together."""
    rounds: int = within("[1, inf)", 6)
    learning_rate: float = within("(0, inf)", 0.02)
    confidence: float = 0.001
    """The paper's kappa: the margin of logits that counts as fooled."""

    stops_early = False
    minimises_distance = True

    def fits(self, threat: Threat) -> bool:
        return threat.norm == "l2"

    def init(self, problem: Problem) -> CarliniState:
        infinite = -problem.unknown_margin()
        return CarliniState(
            images=problem.clean.clone(),
            margin=-infinite,
            distance=infinite,
            w=_first_w(problem.clean),
            adam=Adam.like(problem.clean),
            constant=torch.ones_like(infinite),
            lower_bound=torch.zeros_like(infinite),
            upper_bound=infinite,
            succeeded=torch.zeros_like(infinite, dtype=torch.bool),
        )

    def step(self, state: CarliniState, problem: Problem, index: int) -> CarliniState:
        round_length = max(self.steps // self.rounds, min(self.steps, 10))
        age = index % round_length
        if index and not age:
            self._next_round(state, problem.clean)
        squashed = state.w.tanh()
        point = (squashed + 1) / 2
        value = problem.gradient(point, index)
        change = point - problem.clean
        distance = norms(change, 2)
        fooled = value.margin > self.confidence
        nearer = fooled & (distance < state.distance)
        overwrite(state.images, problem.project(point), nearer)
        state.distance = distance.where(nearer, state.distance)
        state.succeeded |= fooled

        # Of |change|^2 + c max(-margin, -kappa), by the chain rule through tanh.
        gradient = (2 * change - per_image(state.constant * ~fooled) * value.gradient) * (1 - squashed.square()) / 2
        state.w.addcdiv_(*state.adam.update(gradient, age + 1), value=-self.learning_rate * (1 - age / round_length))
        return state

    @staticmethod
    def _next_round(state: CarliniState, clean: Tensor) -> None:
        upper = state.upper_bound = state.constant.where(state.succeeded, state.upper_bound)
        lower = state.lower_bound = state.lower_bound.where(state.succeeded, state.constant)
        between = torch.where(lower > 0, (lower * upper).sqrt(), upper / 10)
        state.constant = between.where(upper.isfinite(), state.constant * 10)
        state.w = _first_w(clean)
        state.adam = Adam.like(clean)
        state.succeeded.zero_()


def _first_w(clean: Tensor) -> Tensor:
    """Pure black and white start half a level inside the range, where tanh still has a gradient."""
    return (2 * clean - 1).clamp(-0.996, 0.996).atanh()
