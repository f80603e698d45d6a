"""Auto-PGD (Croce and Hein, 2020): ascent that halves an image's step whenever its progress stalls."""

from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from epsball.attacks.driver import Search, SearchState
from epsball.attacks.problem import Problem
from epsball.attacks.searches.apgd_l1 import ApgdL1
from epsball.core.batch import overwrite, per_image
from epsball.core.threats import L1, Threat
from epsball.models.fast.model import FastModel

if TYPE_CHECKING:
    from epsball.attacks.attack import Attack

_INERTIA = 0.25
"""The paper's 1 - alpha."""
_ENOUGH_RISES = 0.75
"""The paper's rho."""


@dataclass
class ApgdState(SearchState):
    previous: Tensor
    gradient: Tensor
    loss: Tensor
    step_size: Tensor
    best: Tensor
    best_gradient: Tensor
    best_loss: Tensor
    rises: Tensor
    """Steps since the last checkpoint that raised the loss."""
    loss_to_beat: Tensor
    """The best loss at the last checkpoint, or minus infinity if the step was halved there."""


@dataclass(frozen=True)
class Apgd(Search[ApgdState]):
    """Ascent with inertia, whose step is halved whenever progress stalls (Croce and Hein, 2020).

    The random start and the first comparison of losses follow the authors' code.
    """

    steps: int = 100

    def steps_within(self, evaluations: int) -> int:
        return evaluations - 1

    def settled(self, attack: "Attack", fast_model: FastModel, threat: Threat) -> "Attack":
        if isinstance(threat, L1):
            attack = replace(attack, search=ApgdL1(self.steps))
        return super().settled(attack, fast_model, threat)

    def start(self, problem: Problem) -> Tensor:
        """A random point on the edge of the ball."""
        noise = problem.threat.sample(problem.clean, problem.rng.at("start"))
        length = problem.threat.distance(noise, torch.zeros_like(noise)).clamp_min(1e-30)
        return problem.project(problem.clean + noise * per_image(problem.threat.eps / length))

    def init(self, problem: Problem) -> ApgdState:
        images = self.start(problem)
        first = problem.gradient(images, "first")
        zeros = torch.zeros_like(first.loss)
        return ApgdState(
            images=images,
            margin=first.margin,
            previous=images,
            gradient=first.gradient,
            loss=zeros,  # the authors' code compares the first step with zero
            step_size=zeros + 2 * problem.threat.eps,
            best=images.clone(),
            best_gradient=first.gradient.clone(),
            best_loss=first.loss,
            rises=zeros.clone(),
            loss_to_beat=zeros - torch.inf,
        )

    def step(self, state: ApgdState, problem: Problem, index: int) -> ApgdState:
        if window := _checkpoints(self.steps).get(index):
            self._halve_where_stalled(state, window)
        here = state.images
        moved = problem.project(here.addcmul(problem.threat.direction(state.gradient), per_image(state.step_size)))
        if index > 0:
            moved = problem.project(moved.lerp_(here, _INERTIA).add_(here - state.previous, alpha=_INERTIA))
        value = problem.gradient(moved, index)
        better = value.loss > state.best_loss
        overwrite(state.best, moved, better)
        overwrite(state.best_gradient, value.gradient, better)
        state.best_loss = value.loss.where(better, state.best_loss)
        state.rises += value.loss > state.loss
        return replace(state, previous=here, images=moved, **vars(value))

    def result(self, state: ApgdState) -> Tensor:
        return state.best

    @staticmethod
    def _halve_where_stalled(state: ApgdState, window: int) -> None:
        stalled = (state.rises <= _ENOUGH_RISES * window) | (state.best_loss <= state.loss_to_beat)
        state.step_size = torch.where(stalled, state.step_size / 2, state.step_size)
        state.loss_to_beat = state.best_loss.masked_fill(stalled, -torch.inf)
        state.rises.zero_()
        overwrite(state.images, state.best, stalled)
        overwrite(state.gradient, state.best_gradient, stalled)


@cache
def _checkpoints(steps: int) -> dict[int, int]:
    """The steps before which progress is judged, each with the number of steps since the one before."""
    window, shrink, shortest = (max(int(share * steps), 1) for share in (0.22, 0.03, 0.06))
    checkpoints = {}
    at = 0
    while (at := at + window) < steps:
        checkpoints[at] = window
        window = max(window - shrink, shortest)
    return checkpoints
