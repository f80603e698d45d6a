"""The default search for the smallest change. It spends its steps on the classes that turn out to be nearest."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from epsball.attacks.attacker import full_pool_size
from epsball.attacks.driver import Outcome, run
from epsball.attacks.edits.smoothed import SmoothedGradients
from epsball.attacks.objective import Objective
from epsball.attacks.problem import Problem
from epsball.attacks.searches.minimising.base import InPhases, Minimising, Nearest, clean_scores, norm_of
from epsball.attacks.searches.minimising.dive import Dive
from epsball.attacks.searches.minimising.walks import BoundaryWalk, SwapWalk, linearised_start
from epsball.core.batch import rows_where
from epsball.core.losses import CrossEntropy, Goal, rivals
from epsball.core.threats import Norm
from epsball.runtime.progress import Advance

_LINEARISED, _WALKED, _FINALISTS = 24, 9, 3
"""How many classes reach each stage, at most."""
_ALWAYS_WALKED = 2
_CLOSE = 1.15
"""A class stays in the race within this many times the least distance."""
_MOST_ROUNDS = 3
_CONVERGED = 0.005
"""The share of its distance that an image must lose in a round, to get another."""
_BOLDNESS = (0.5, 1.5, 0.25)
"""For each round of swaps."""
_MASKED = 1.5
"""A linear model that puts the boundary this many times too far shows a gradient that is masked near the image."""
_MOST_DIVES, _MOST_FAILED_DIVES = 12, 4
_DIVE_SMOOTHING = SmoothedGradients(width=0.35, spread=3)


@dataclass(frozen=True)
class NearestBoundary(InPhases):
    """Ranks the classes by a linear model, then by short walks along their boundaries, and refines the nearest.

    It is our own. `steps` is the length of a round of refinement, and the other stages are shares of that.
    """

    steps: int = 100

    def minimise(self, problem: Problem, advance: Advance) -> Outcome:
        norm = norm_of(problem)
        race = _Race(problem, self)
        race.walk(race.is_promising, partial(BoundaryWalk, max(self.steps // 10, 1)))
        advance(0.3 * len(problem.clean))
        finalists = race.nearest(_FINALISTS, _CLOSE) & race.is_open(reach=2)
        race.walk(finalists, partial(BoundaryWalk, max(self.steps // 4, 1)))
        advance(0.3 * len(problem.clean))

        is_masked = race.is_masked() & norm.takes_small_steps
        self._refine(race, norm, only_once=is_masked)
        self._dive(race, problem.objective, is_masked)
        advance(0.4 * len(problem.clean))
        return race.outcome()

    def _refine(self, race: "_Race", norm: Norm, only_once: Tensor) -> None:
        is_improving = torch.ones_like(only_once)
        for number in range(_MOST_ROUNDS):
            before = race.least
            # Nothing is nearer than one value.
            chosen = race.nearest(1) & is_improving & race.is_open(reach=1.3) & (before > int(norm.is_count))
            walk = partial(SwapWalk, boldness=_BOLDNESS[number]) if norm.is_count else BoundaryWalk
            race.walk(chosen, partial(walk, self.steps), is_aimed=False)
            is_improving &= ~(race.least > before * (1 - _CONVERGED)) | (norm.is_count and number == 0)
            is_improving &= ~only_once

    def _dive(self, race: "_Race", objective: Objective, chosen: Tensor) -> None:
        """In turn towards any class, the nearest and the next."""
        objective = replace(objective, edits=(_DIVE_SMOOTHING,))
        failures = torch.where(chosen, 0, _MOST_FAILED_DIVES)
        for number in range(_MOST_DIVES):
            before, turn = race.least, number % 3
            pairs = race.nearest(2) & ~race.nearest(1) if turn == 2 else race.nearest(1)
            pairs &= (failures < _MOST_FAILED_DIVES) & race.is_open(reach=1.3) & before.isfinite()
            race.restart_at_nearest(pairs)
            is_aimed = turn > 0
            dive_objective = objective if is_aimed else replace(objective, loss=CrossEntropy())
            race.walk(pairs, partial(Dive, max(self.steps // 3, 1)), is_aimed, dive_objective)
            failures = (failures + 1).masked_fill(race.least < before, 0)


class _Race:
    """The nearest point so far for each of an image's rival classes. Tensors are [rivals, images]."""

    def __init__(self, problem: Problem, search: Minimising[Any]) -> None:
        self._problem = problem
        self._search = search
        self._walks = 0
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

    def nearest(self, count: int, slack: float = torch.inf) -> Tensor:
        """Marks each image's nearest classes, if they are within `slack` times the least distance."""
        by_estimate = self._estimates.argsort(dim=0, stable=True)  # which decides between equal distances
        order = by_estimate.gather(0, self.distances.gather(0, by_estimate).argsort(dim=0, stable=True))
        return (order.argsort(0) < count) & (self.distances <= slack * self.least)

    def is_masked(self) -> Tensor:
        return self._estimates.amin(0) > _MASKED * self.least

    def restart_at_nearest(self, chosen: Tensor) -> None:
        """Gives these pairs their image's nearest answer, whichever class that is of."""
        ranks, rows = chosen.nonzero().T
        nearest = self.outcome()
        self._points[ranks, rows], self.distances[ranks, rows] = nearest.images[rows], -nearest.closest[rows]

    def is_open(self, reach: float) -> Tensor:
        """If only the budget matters, the images that are outside it, and within `reach` times as far."""
        if not self._search.within_budget:
            return self.least > 0
        eps = self._problem.threat.eps
        farthest = reach * (eps + 2 * norm_of(self._problem).is_count)
        return (self.least > eps) & ((self.least <= farthest) | self.least.isinf())

    def walk(
        self,
        chosen: Tensor,
        walk: Callable[..., Minimising[Any]],
        is_aimed: bool = True,
        objective: Objective | None = None,
    ) -> None:
        """From where each chosen pair has got to: towards its own class if `is_aimed`, or else the problem's goal."""
        self._walks += 1
        whole = self._problem
        for pairs in chosen.nonzero().split(full_pool_size(whole.fast_model.classifier)) if chosen.any() else ():
            ranks, rows = pairs.T
            part = whole.take(rows)
            part = Problem.fresh(
                whole.fast_model,
                objective or whole.objective,
                whole.threat,
                part.clean,
                self._goal(rows, self._rivals[ranks, rows]) if is_aimed else part.goal,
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
