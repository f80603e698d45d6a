"""Universal perturbations (Moosavi-Dezfooli et al., 2017): one change that is added to every image."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from epsball.attacks.driver import Search, SearchState
from epsball.attacks.objective import JobData
from epsball.attacks.problem import Problem
from epsball.core.batch import normalised, per_image
from epsball.core.threats import Threat
from epsball.runtime.messages import EpsballError, note

_ENOUGH_LOSS = 9
"""An image that is this wrong stops counting."""


@dataclass(frozen=True)
class Universal(Search[SearchState]):
    """Adds one perturbation to every image (Moosavi-Dezfooli et al., 2017). A job fits one if there is none.

    It is fitted by stochastic ascent on a capped loss, after Shafahi et al. (2020), not by the paper's DeepFool steps.
    """

    steps: int = 100
    """Updates while fitting, each on one batch."""
    perturbation: Tensor | None = field(default=None, compare=False)

    stops_early = False

    def fitted(self, data: JobData) -> "Universal":
        if self.perturbation is not None:
            return self
        note("The universal perturbation is fitted on the images that it is scored on.")
        return replace(self, perturbation=data.trained("universal", self._ascend))

    def _ascend(self, batches: Iterable[Problem]) -> Tensor:
        change = velocity = torch.zeros(())
        for index, batch in enumerate(batches):
            value = batch.gradient((batch.clean + change).clamp(0, 1), index)
            gradient = (normalised(value.gradient, 1) * per_image(value.loss < _ENOUGH_LOSS)).mean(0, keepdim=True)
            velocity = gradient + 0.8 * velocity
            step_size = batch.threat.eps * max(0.3, 2 / self.steps) * (1 - index / self.steps)
            change = batch.threat.shorten(change + step_size * batch.threat.direction(velocity))
        return change

    def suited_to(self, threat: Threat) -> "Universal":
        return replace(self, steps=1)

    def init(self, problem: Problem) -> SearchState:
        return SearchState(problem.clean, problem.unknown_margin())

    def step(self, state: SearchState, problem: Problem, index: int) -> SearchState:
        if self.perturbation is None or self.perturbation.shape[-3:] != problem.clean.shape[1:]:
            raise EpsballError("This universal perturbation was not fitted to images of this shape.")
        return SearchState(problem.project(problem.clean + self.perturbation.to(problem.clean)), state.margin)
