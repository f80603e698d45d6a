"""A pool of images under attack, as a search sees it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from epsball.attacks.objective import Objective, Reading
from epsball.losses import Goal
from epsball.models.surrogate import Surrogate
from epsball.rng import Rng
from epsball.rows import select
from epsball.threat import Threat


@dataclass(frozen=True)
class Tally:
    """What each image has cost so far."""

    queries: Tensor
    """Forward passes."""
    gradients: Tensor
    """How many of them had a backward pass too."""
    had_slope: Tensor
    """Whether any of those gradients was not zero."""

    @classmethod
    def empty(cls, images: Tensor) -> "Tally":
        count = torch.zeros(len(images), dtype=torch.long, device=images.device)
        return cls(count, count.clone(), count.bool())

    def put(self, rows: Tensor, other: "Tally") -> None:
        for name, values in vars(other).items():
            getattr(self, name)[rows] = values


@dataclass(frozen=True)
class Problem:
    surrogate: Surrogate
    objective: Objective
    threat: Threat
    clean: Tensor
    goal: Goal
    rng: Rng
    tally: Tally

    def take(self, rows: Tensor) -> "Problem":
        clean, goal, rng, tally = select((self.clean, self.goal, self.rng, self.tally), rows)
        return replace(self, clean=clean, goal=goal, rng=rng, tally=tally)

    def unknown_margin(self) -> Tensor:
        return self.clean.new_full((len(self.clean),), -torch.inf)

    def project(self, images: Tensor) -> Tensor:
        return self.threat.project(images, self.clean)

    def gradient(self, images: Tensor, *site: int | str) -> Reading:
        """The objective and its gradient. `site` names the random draws, and should include the step."""
        reading = self.objective.read(self.surrogate, images, self.goal, self.rng.at(*site), gradient=True)
        passes = self.objective.passes(self.surrogate)
        self.tally.queries.add_(passes)
        self.tally.gradients.add_(passes)
        if images.device.type != "cpu" or not self.tally.had_slope.all():
            self.tally.had_slope.logical_or_(reading.gradient.flatten(1).abs().amax(1) > 0)
        return reading

    def query(self, images: Tensor, *site: int | str, rows: Tensor | slice = slice(None)) -> Reading:
        """The objective alone, at one image for each of `rows`."""
        self.tally.queries[rows] += self.objective.passes(self.surrogate)
        goal, rng = select((self.goal, self.rng.at(*site)), rows)
        return self.objective.read(self.surrogate, images, goal, rng, gradient=False)
