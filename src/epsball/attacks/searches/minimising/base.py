"""What the minimising searches share: keeping the nearest adversarial point, and having it confirmed."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from epsball.attacks.attacker import DECISIVE
from epsball.attacks.driver import EarlyStop, Outcome, Search, SearchState, Verifier, run
from epsball.attacks.objective import ObjectiveValue
from epsball.attacks.problem import Problem
from epsball.core.batch import norms, overwrite, per_image, rows_where
from epsball.core.threats import Norm, Threat
from epsball.models.scores import magnitude
from epsball.runtime.messages import EpsballError
from epsball.runtime.progress import Advance

_CLEAR_LEAD = 1.2 * DECISIVE
"""The margin that counts as fooled, as a share of the largest clean logit. The verifier asks a little less."""
_GROWTHS = (1, 1.0001, 1.001, 1.01, 1.03, 1.1, 1.3, 2)
"""Multiples of a change to try, where the user's model does not confirm it: as when that model is random."""


@dataclass
class Nearest(SearchState):
    """`images` is the nearest adversarial point so far, or the clean image. `margin` is minus its distance."""

    point: Tensor
    """Where the search is."""
    least_margin: Tensor

    @classmethod
    def at(cls, point: Tensor, problem: Problem, scores: Tensor) -> "Nearest":
        return cls(problem.clean.clone(), problem.unknown_margin(), point, _CLEAR_LEAD * magnitude(scores))

    @property
    def distance(self) -> Tensor:
        """Infinite until an adversarial point has been found."""
        return -self.margin

    def visit(self, problem: Problem, *site: int | str) -> tuple[ObjectiveValue, Tensor]:
        """The objective at `point`, and whether that is adversarial. It is kept if it is the nearest such."""
        change = self.point - problem.clean
        radii = norms(change, 2) / math.sqrt(change.shape[1:].numel())
        value = replace(problem, radii=radii).gradient(self.point, *site)
        is_adversarial = value.margin > self.least_margin
        distance = norm_of(problem).length(change)
        is_nearer = is_adversarial & (distance < self.distance)
        overwrite(self.images, self.point, is_nearer)
        self.margin = (-distance).where(is_nearer, self.margin)
        return value, is_adversarial


@dataclass(frozen=True)
class Minimising[S: Nearest](Search[S], ABC):
    """A search that ignores the budget until it ends. An image with no answer inside it is then left clean."""

    within_budget: bool = field(default=False, kw_only=True)
    """Leave an image at its first answer inside the budget, in place of looking for the smallest."""

    stops_early = False
    minimises_distance = True

    def fits(self, threat: Threat) -> bool:
        return isinstance(threat, Norm)

    def run(
        self, problem: Problem, verifier: Verifier, white_box: bool, early_stop: EarlyStop | None, advance: Advance
    ) -> Outcome:
        """The outcome's `closest` is the share of the budget that is left over, which is negative outside it."""
        if problem.is_trivial:
            advance(len(problem.clean))
            return Outcome.unchanged(problem)
        found = self.minimise(problem, advance)
        outcome = replace(Outcome.unchanged(problem), closest=1 + found.closest / problem.threat.eps, count=found.count)
        for growth in _GROWTHS:
            rows = rows_where(~outcome.solved & (outcome.closest >= 0))
            if len(rows) == 0:
                break
            part = problem.take(rows)
            images = found.images[rows] if growth == 1 else part.project(part.clean.lerp(found.images[rows], growth))
            is_confirmed = verifier(images, part)
            outcome.images[rows[is_confirmed]] = images[is_confirmed]
            outcome.solved[rows] = is_confirmed
        return outcome

    def minimise(self, problem: Problem, advance: Advance) -> Outcome:
        """The nearest points, with minus their distances as `closest`."""
        return run(self, problem, None, self.once_within_budget(problem), advance)

    def result(self, state: S) -> Tensor:
        """Where there is no answer yet, the point to go on from."""
        return state.images.where(per_image(state.distance.isfinite()), state.point)

    def once_within_budget(self, problem: Problem) -> EarlyStop | None:
        return (lambda step, places, closest: -closest <= problem.threat.eps) if self.within_budget else None

    def steps_within(self, evaluations: int) -> int:
        return evaluations - 1


@dataclass(frozen=True)
class InPhases(Minimising[Nearest], ABC):
    """A minimising search that runs others, and takes no steps of its own."""

    @abstractmethod
    def minimise(self, problem: Problem, advance: Advance) -> Outcome: ...

    def init(self, problem: Problem) -> Nearest:
        raise NotImplementedError

    def step(self, state: Nearest, problem: Problem, index: int) -> Nearest:
        raise NotImplementedError

    def steps_within(self, evaluations: int) -> int:
        raise EpsballError("This search has no fixed cost per step. Limit its steps, not passes.")


def norm_of(problem: Problem) -> Norm:
    assert isinstance(problem.threat, Norm)
    return problem.threat


def clean_scores(problem: Problem) -> Tensor:
    """The logits that the search sees, which lie behind the model's output if that hides them."""
    model, clean = problem.fast_model, problem.clean
    problem.count.queries.add_(len(model.members))
    with torch.no_grad():
        return torch.cat(model.classifier.in_batches(len(clean), lambda rows: model(clean[rows])))


def dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).flatten(1).sum(1)


def cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


def scaled_to(change: Tensor, lengths: Tensor) -> Tensor:
    """With these Euclidean lengths."""
    return change * per_image(lengths / norms(change, 2).clamp_min(1e-20))
