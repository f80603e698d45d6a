"""Annealed ascent: long steps that shrink to nothing, made for gradients whose smoothing shrinks with them."""

import math
from dataclasses import dataclass

from torch import Tensor

from epsball.attacks.driver import Search, SearchState
from epsball.attacks.problem import Problem
from epsball.core.batch import overwrite
from epsball.runtime.messages import require


@dataclass
class AnnealState(SearchState):
    gradient: Tensor
    best: Tensor
    best_margin: Tensor


@dataclass(frozen=True)
class Anneal(Search[AnnealState]):
    """Steepest ascent whose step falls from eps to 0 on a cosine. It keeps the point with the best margin.

    It is our own. Many short runs from random corners of the box find more than a few long ones, and momentum loses.
    """

    steps: int = 25
    start: str = "corner"
    """A random "corner" of the ball, or the "centre" of what it allows."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.start in ("corner", "centre"), f"anneal's start is corner or centre, not {self.start!r}.")

    def steps_within(self, evaluations: int) -> int:
        return evaluations - 1

    def init(self, problem: Problem) -> AnnealState:
        signs = problem.rng.at("start").signs(*problem.clean.shape[1:]).to(problem.clean.dtype)
        change = problem.threat.eps * problem.threat.direction(signs)
        images = problem.project(problem.clean + change)
        if self.start == "centre":  # which is not the clean image, where that is near black or white
            images = images.lerp_(problem.project(problem.clean - change), 0.5)
        first = problem.gradient(images, "first")
        return AnnealState(images, first.margin, first.gradient, images.clone(), first.margin)

    def step(self, state: AnnealState, problem: Problem, index: int) -> AnnealState:
        step_size = problem.threat.eps * (1 + math.cos(math.pi * index / self.steps)) / 2
        images = problem.project(state.images.add(problem.threat.direction(state.gradient), alpha=step_size))
        is_last = index == self.steps - 1
        value = problem.query(images, index) if is_last else problem.gradient(images, index)
        is_better = value.margin > state.best_margin
        overwrite(state.best, images, is_better)
        best_margin = value.margin.where(is_better, state.best_margin)
        return AnnealState(images, value.margin, value.gradient, state.best, best_margin)

    def result(self, state: AnnealState) -> Tensor:
        return state.best
