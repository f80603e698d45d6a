"""A pool of images under attack, as a search sees it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from epsball.attacks.objective import Memory, Objective, Pass, Reading
from epsball.losses import Goal
from epsball.models.surrogate import Surrogate
from epsball.rng import Rng
from epsball.rows import reads_at_once, select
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
    memory: Memory

    @classmethod
    def fresh(
        cls, surrogate: Surrogate, objective: Objective, threat: Threat, clean: Tensor, goal: Goal, rng: Rng
    ) -> "Problem":
        return cls(surrogate, objective, threat, clean, goal, rng, Tally.empty(clean), Memory.empty(clean))

    @property
    def radius(self) -> float:
        """How far the budget lets a typical value move."""
        return self.threat.eps * self.threat.per_value(self.clean.shape[1:].numel())

    def take(self, rows: Tensor) -> "Problem":
        names = ("clean", "goal", "rng", "tally", "memory")
        return replace(self, **{name: select(getattr(self, name), rows) for name in names})

    def unknown_margin(self) -> Tensor:
        return self.clean.new_full((len(self.clean),), -torch.inf)

    def project(self, images: Tensor) -> Tensor:
        return self.threat.project(images, self.clean)

    def gradient(self, images: Tensor, *site: int | str) -> Reading:
        """The objective and its gradient. `site` names the random draws, and should include the step."""
        reading = self.objective.read(self.surrogate, images, self._pass(site), gradient=True)
        passes = self.objective.passes(self.surrogate)
        self.tally.queries.add_(passes)
        self.tally.gradients.add_(passes)
        if not reads_at_once(images) or not self.tally.had_slope.all():
            self.tally.had_slope.logical_or_(reading.gradient.flatten(1).abs().amax(1) > 0)
        return reading

    def query(self, images: Tensor, *site: int | str, rows: Tensor | None = None) -> Reading:
        """The objective alone, at one image for each of `rows`, or of the pool."""
        self.tally.queries[slice(None) if rows is None else rows] += self.objective.passes(self.surrogate)
        at = self._pass(site) if rows is None else select(self._pass(site), rows)
        return self.objective.read(self.surrogate, images, at, gradient=False)

    def _pass(self, site: tuple[int | str, ...]) -> Pass:
        return Pass(
            self.rng.at(*site), self.clean, self.goal, self.radius, self.memory, torch.zeros_like(self.memory.places)
        )
