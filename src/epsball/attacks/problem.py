"""A pool of images under attack, as a search sees it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from epsball.attacks.objective import Memory, Objective, ObjectiveValue, Pass
from epsball.core.batch import reads_at_once, select
from epsball.core.losses import Goal
from epsball.core.rng import Rng
from epsball.core.threats import Threat
from epsball.models.fast.model import FastModel


@dataclass(frozen=True)
class QueryCount:
    """What each image has cost so far."""

    queries: Tensor
    """Forward passes."""
    gradients: Tensor
    """How many of them had a backward pass too."""
    had_gradient: Tensor
    """Whether any of those gradients was not zero."""

    @classmethod
    def empty(cls, images: Tensor) -> "QueryCount":
        count = torch.zeros(len(images), dtype=torch.long, device=images.device)
        return cls(count, count.clone(), count.bool())

    def add(self, rows: Tensor, more: "QueryCount") -> None:
        """A row may appear several times."""
        self.queries.index_add_(0, rows, more.queries)
        self.gradients.index_add_(0, rows, more.gradients)
        self.had_gradient[rows[more.had_gradient]] = True


@dataclass(frozen=True)
class Problem:
    """A pool of images under attack. A search asks it for the objective's `gradient`, or for a `query` without."""

    fast_model: FastModel
    objective: Objective
    threat: Threat
    clean: Tensor
    goal: Goal
    rng: Rng
    count: QueryCount
    memory: Memory
    progress: float = 0.0
    """The share of its steps that the search has taken."""
    radii: Tensor | None = None
    """How far a typical value of each image has moved, from a search that has no one budget."""

    @classmethod
    def fresh(
        cls, fast_model: FastModel, objective: Objective, threat: Threat, clean: Tensor, goal: Goal, rng: Rng
    ) -> "Problem":
        return cls(fast_model, objective, threat, clean, goal, rng, QueryCount.empty(clean), Memory.empty(clean))

    @property
    def radius(self) -> float:
        """How far the budget lets a typical value move."""
        return self.threat.eps * self.threat.per_value(self.clean)

    @property
    def is_trivial(self) -> bool:
        """Whether there is no image, or no budget."""
        return len(self.clean) == 0 or self.threat.eps == 0

    def take(self, rows: Tensor) -> "Problem":
        names = ("clean", "goal", "rng", "count", "memory", "radii")
        return replace(self, **{name: select(getattr(self, name), rows) for name in names})

    def unknown_margin(self) -> Tensor:
        return self.clean.new_full((len(self.clean),), -torch.inf)

    def project(self, images: Tensor) -> Tensor:
        return self.threat.project(images, self.clean)

    def gradient(self, images: Tensor, *site: int | str) -> ObjectiveValue:
        """The objective and its gradient. `site` names the random draws, and should include the step."""
        value = self.objective.read(self.fast_model, images, self._pass(site), gradient=True)
        passes = self.objective.passes(self.fast_model)
        self.count.queries.add_(passes)
        self.count.gradients.add_(passes)
        if not reads_at_once(images) or not self.count.had_gradient.all():
            self.count.had_gradient.logical_or_(value.gradient.flatten(1).abs().amax(1) > 0)
        return value

    def query(self, images: Tensor, *site: int | str, rows: Tensor | None = None) -> ObjectiveValue:
        """The objective alone, at one image for each of `rows`, or of the pool."""
        self.count.queries[slice(None) if rows is None else rows] += self.objective.passes(self.fast_model)
        at = self._pass(site) if rows is None else select(self._pass(site), rows)
        return self.objective.read(self.fast_model, images, at, gradient=False)

    def _pass(self, site: tuple[int | str, ...]) -> Pass:
        first_copy = torch.zeros_like(self.memory.places)
        rng = self.rng.at(*site)
        return Pass(
            rng, self.clean, self.goal, self.radius, self.memory, first_copy, self.rng, self.progress, self.radii
        )
