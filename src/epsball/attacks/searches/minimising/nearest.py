"""The default search for the smallest change. It spends its steps on the classes that turn out to be nearest."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from epsball.attacks.attacker import full_pool_size
from epsball.attacks.driver import Outcome, run
from epsball.attacks.problem import Problem
from epsball.attacks.searches.minimising.base import Minimising, Nearest, clean_scores, norm_of
from epsball.attacks.searches.minimising.walks import BoundaryWalk, SwapWalk, linearised_start
from epsball.core.batch import rows_where
from epsball.core.losses import Goal, rivals
from epsball.runtime.messages import EpsballError
from epsball.runtime.progress import Advance

_LINEARISED, _WALKED, _FINALISTS = 24, 9, 3
"""How many classes reach each stage, at most."""
_ALWAYS_WALKED = 2
_MOST_ROUNDS = 3
_CONVERGED = 0.005
"""The share of its distance that an image must lose in a round, to get another."""
_BOLDNESS = (0.5, 1.5, 0.25)
"""For each round of swaps."""


@dataclass(frozen=True)
class NearestBoundary(BoundaryWalk):
    """Ranks the classes by a linear model, then by short walks along their boundaries, and refines the nearest.

    It is our own. `steps` is the length of a round of refinement, and the earlier stages are shares of that.
    """

    def steps_within(self, evaluations: int) -> int:
        raise EpsballError("nearest has no fixed cost per step. Limit its steps, not passes.")

    def minimise(self, problem: Problem, advance: Advance) -> Outcome:
        race = _Race(problem, self)
        race.walk(race.is_promising, partial(BoundaryWalk, max(self.steps // 10, 1)))
        advance(0.3 * len(problem.clean))
        finalists = race.nearest(_FINALISTS, slack=1.15) & race.is_open(reach=2)
        race.walk(finalists, partial(BoundaryWalk, max(self.steps // 4, 1)))
        advance(0.3 * len(problem.clean))

        race.aims_at_any_class = problem.goal.targets is None
        is_count = norm_of(problem).is_count
        is_improving = torch.ones_like(race.least, dtype=torch.bool)
        for number in range(_MOST_ROUNDS):
            before = race.least
            # Nothing is nearer than one value.
            chosen = race.nearest(1) & is_improving & race.is_open(reach=1.3) & (before > int(is_count))
            walk = partial(SwapWalk, boldness=_BOLDNESS[number]) if is_count else BoundaryWalk
            race.walk(chosen, partial(walk, self.steps))
            is_improving &= ~(race.least > before * (1 - _CONVERGED)) | (is_count and number == 0)
        advance(0.4 * len(problem.clean))
        return race.outcome()


class _Race:
    """The nearest point so far for each of an image's rival classes. Tensors are [rivals, images]."""

    def __init__(self, problem: Problem, search: Minimising[Any]) -> None:
        self._problem = problem
        self._search = search
        self._walks = 0
        self.aims_at_any_class = False
        self._scores = clean_scores(problem)
        goal = problem.goal
        self._rivals = rivals(self._scores, goal.labels, _LINEARISED).T if goal.targets is None else goal.targets[None]

        least_margin = Nearest.at(problem.clean, problem, self._scores).least_margin
        self._points = problem.clean.new_empty(min(len(self._rivals), _WALKED), *problem.clean.shape)
        estimates = self._points.new_full(self._points.shape[:2], torch.inf)
        kept = torch.empty_like(estimates, dtype=torch.long)
        images = torch.arange(len(problem.clean), device=estimates.device)
        for rank, rival in enumerate(self._rivals):
            aimed = replace(problem, goal=self._goal(images, rival), progress=1.0)
            start = linearised_start(aimed, least_margin)
            estimate = norm_of(problem).distance(start, problem.clean)
            # Once every place is taken, a class can only replace the farthest.
            place = torch.full_like(rival, rank) if rank < _WALKED else estimates.argmax(0)
            rows = rows_where(estimate < estimates[place, images])
            for table, values in ((self._points, start), (estimates, estimate), (kept, rival)):
                table[place[rows], rows] = values[rows]
        self._rivals = kept
        self._estimates = estimates
        self.is_promising = estimates <= 2 * estimates.amin(0)
        self.is_promising[:_ALWAYS_WALKED] = True
        self.distances = torch.full_like(estimates, torch.inf)

    @property
    def least(self) -> Tensor:
        return self.distances.amin(0)

    def nearest(self, count: int, slack: float = 1) -> Tensor:
        """Marks each image's nearest classes, if they are within `slack` times the least distance."""
        by_estimate = self._estimates.argsort(dim=0, stable=True)  # which decides between equal distances
        order = by_estimate.gather(0, self.distances.gather(0, by_estimate).argsort(dim=0, stable=True))
        return (order.argsort(0) < count) & (self.distances <= slack * self.least)

    def is_open(self, reach: float) -> Tensor:
        """If only the budget matters, the images that are outside it, and within `reach` times as far."""
        if not self._search.within_budget:
            return self.least > 0
        eps = self._problem.threat.eps
        farthest = reach * (eps + 2 * norm_of(self._problem).is_count)
        return (self.least > eps) & ((self.least <= farthest) | self.least.isinf())

    def walk(self, chosen: Tensor, walk: Callable[..., Minimising[Any]]) -> None:
        """From where each chosen pair has got to."""
        self._walks += 1
        whole = self._problem
        for pairs in chosen.nonzero().split(full_pool_size(whole.fast_model.classifier)) if chosen.any() else ():
            ranks, rows = pairs.T
            part = whole.take(rows)
            part = Problem.fresh(
                whole.fast_model,
                whole.objective,
                whole.threat,
                part.clean,
                part.goal if self.aims_at_any_class else self._goal(rows, self._rivals[ranks, rows]),
                part.rng.of_copy(ranks).at("walk", self._walks),
            )
            start = Nearest.at(self._points[ranks, rows], part, self._scores[rows])
            found = run(walk(start=start), part, None, self._search.once_within_budget(whole))
            whole.count.add(rows, found.count)
            better = rows_where(-found.closest <= self.distances[ranks, rows])
            self._points[ranks[better], rows[better]] = found.images[better]
            self.distances[ranks[better], rows[better]] = -found.closest[better]

    def outcome(self) -> Outcome:
        least, ranks = self.distances.min(0)
        points = self._points[ranks, torch.arange(len(ranks), device=ranks.device)]
        return Outcome(points, least < 0, -least, self._problem.count)

    def _goal(self, rows: Tensor, rival: Tensor) -> Goal:
        goal = self._problem.goal
        return Goal(goal.labels[rows], rival, any_class=goal.targets is None or goal.any_class)
