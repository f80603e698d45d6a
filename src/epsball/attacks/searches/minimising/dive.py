"""A fresh start just inside the nearest answer so far, for a model whose boundary a walk cannot follow."""

from dataclasses import dataclass

import torch
from torch import Tensor

from epsball.attacks.problem import Problem
from epsball.attacks.searches.minimising.base import Minimising, Nearest, cosine, norm_of
from epsball.core.batch import per_image

_SHRINK = 0.995


@dataclass
class DiveState(Nearest):
    radius: Tensor


@dataclass(frozen=True)
class Dive(Minimising[DiveState]):
    """`Anneal` from a random corner of a ball that is a little too small for the start. Each success shrinks it."""

    start: Nearest

    def init(self, problem: Problem) -> DiveState:
        norm, clean = norm_of(problem), problem.clean
        radius = _SHRINK * norm.distance(self.start.point, clean)
        signs = problem.rng.at("start").signs(*clean.shape[1:]).to(clean.dtype)
        corner = norm.project_to(clean.addcmul(norm.direction(signs), per_image(radius)), clean, radius)
        return DiveState(**vars(self.start) | {"point": corner}, radius=radius)

    def step(self, state: DiveState, problem: Problem, index: int) -> DiveState:
        norm = norm_of(problem)
        value, is_adversarial = state.visit(problem, index)
        state.radius = state.radius * torch.where(is_adversarial, _SHRINK, 1)
        step_size = per_image(state.radius * cosine(1, 0, index / self.steps))
        moved = state.point.addcmul(norm.direction(value.gradient), step_size)
        state.point = norm.project_to(moved, problem.clean, state.radius)
        return state
