"""Universal perturbations (Moosavi-Dezfooli et al., 2017): one change that is added to every image."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import ClassVar

import torch
from torch import Tensor

from epsball.attacks.driver import Search, SearchState
from epsball.attacks.problem import Problem
from epsball.core.batch import normalised, per_image
from epsball.core.threats import Threat
from epsball.runtime.messages import EpsballError

_ENOUGH_LOSS = 9
"""An image that is this wrong stops counting, as in Shafahi et al. (2020)."""


@dataclass(frozen=True)
class Universal(Search[SearchState]):
    """Adds a perturbation that `fitted` found by stochastic ascent. A job fits one if there is none."""

    steps: int = 100
    """Updates while fitting, each on one batch."""
    perturbation: Tensor | None = field(default=None, compare=False)

    stops_early: ClassVar[bool] = False

    def fitted(self, batches: Iterable[Problem]) -> "Universal":
        change = velocity = torch.zeros(())
        for index, batch in enumerate(batches):
            reading = batch.gradient((batch.clean + change).clamp(0, 1), index)
            counts = per_image(reading.loss < _ENOUGH_LOSS)
            slope = (normalised(reading.gradient, 1) * counts).mean(0, keepdim=True)
            velocity = slope + 0.8 * velocity
            stride = batch.threat.eps * max(0.3, 2 / self.steps) * (1 - index / self.steps)
            change = batch.threat.shorten(change + stride * batch.threat.direction(velocity))
        return replace(self, perturbation=change)

    def suited_to(self, threat: Threat) -> "Universal":
        return replace(self, steps=1)

    def init(self, problem: Problem) -> SearchState:
        return SearchState(problem.clean, problem.unknown_margin())

    def step(self, state: SearchState, problem: Problem, index: int) -> SearchState:
        if self.perturbation is None or self.perturbation.shape[-3:] != problem.clean.shape[1:]:
            raise EpsballError("This universal perturbation was not fitted to images of this shape.")
        return SearchState(problem.project(problem.clean + self.perturbation.to(problem.clean)), state.margin)
