"""The smallest changes for one pool of images, by every means that the model allows."""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from epsball.attacks.attack import Attack
from epsball.attacks.attacker import Attacker
from epsball.attacks.catalogue import parse_attack
from epsball.core.batch import rows_where, select
from epsball.core.losses import Goal
from epsball.core.threats import Norm
from epsball.evaluation.runner import AttackRun, Runner
from epsball.runtime.progress import Advance, ignore

_PROBE = "square(steps=50)"
_MOST_PROBED = 16
_DESCENT = "square(steps=1000)"
_RUNG = 0.85
"""Each budget of the descent, as a share of the one before."""
_MOST_FAILURES = 2


@dataclass
class Pool:
    """Tensors have a row for each of `positions`. It holds no model, so that processes can hand it round."""

    positions: Tensor
    goal: Goal
    distances: Tensor
    queries: Tensor
    found_by: list[str | None]
    images: dict[int, Tensor] = field(default_factory=dict)
    """By row."""
    is_misled: bool = False
    """Square has done far better than the gradients."""

    @classmethod
    def of(cls, positions: Tensor, goal: Goal) -> "Pool":
        count = len(positions)
        return cls(positions, goal, torch.full((count,), math.inf), torch.zeros_like(positions), [None] * count)

    def minimise(self, runner: Runner, attacker: Attacker, rivals: Tensor, advance: Advance) -> None:
        """Every restart and rival class gets all the images, since a later one may find a smaller change."""
        attack = attacker.attack
        once = replace(attacker, attack=replace(attack, restarts=1, rivals=0))
        goals = [self.goal]
        if attack.rivals and self.goal.targets is None:
            goals = [
                Goal(self.goal.labels, rival, any_class=True) for rival in rivals[self.positions].T[: attack.rivals]
            ]
        attempts = len(goals) * attack.restarts
        rows = torch.arange(len(self.positions))
        for restart in range(attack.restarts):
            for goal in goals:
                self._attack(runner, once, rows, goal, lambda amount: advance(amount / attempts), restart)

    def probe(self, runner: Runner, norm: Norm) -> None:
        """Gives Square half the distance of the farthest images. With honest gradients, that is hopeless."""
        found = rows_where(self.distances.isfinite())
        count = min(math.ceil(len(found) / 4), _MOST_PROBED)
        farthest = found[self.distances[found].argsort(descending=True, stable=True)[:count]]
        if count and (eps := _budget(float(self.distances[farthest].min()) / 2, norm)):
            self.is_misled = bool(self._square(runner, parse_attack(_PROBE), replace(norm, eps=eps), farthest).any())

    def descend(self, runner: Runner, norm: Norm, chosen: Tensor) -> None:
        """Square within ever smaller budgets, until it has failed twice on an image."""
        failures = torch.where(chosen, 0, _MOST_FAILURES)
        eps = norm.eps
        while eps > 1e-6 * norm.eps and (failures < _MOST_FAILURES).any():
            rows = rows_where((failures < _MOST_FAILURES) & (self.distances > eps))
            if len(rows):
                failures[rows] += ~self._square(runner, parse_attack(_DESCENT), replace(norm, eps=eps), rows)
            eps = _budget(eps * _RUNG, norm)

    def _square(self, runner: Runner, attack: Attack, threat: Norm, rows: Tensor) -> Tensor:
        attacker = runner.attacker(runner.samples.classifier, replace(attack, name="square"), threat, white_box=True)
        return self._attack(runner, attacker, rows, self.goal)

    def _attack(
        self, runner: Runner, attacker: Attacker, rows: Tensor, goal: Goal, advance: Advance = ignore, restart: int = 0
    ) -> Tensor:
        """Keeps what is nearer than before. Returns which of the rows it solved."""
        run = AttackRun(attacker, runner.cache.table_for("distance", attacker), "solved")
        restarts = torch.full_like(rows, restart)
        records = runner.attack(run, self.positions[rows], select(goal, rows), advance, restarts=restarts)
        for row, record in zip(rows.tolist(), records, strict=True):
            self.queries[row] += record["queries"]
            if record["solved"] and record["distance"] < self.distances[row]:
                self.distances[row] = record["distance"]
                self.images[row] = record["image"]
                self.found_by[row] = attacker.attack.name
        return torch.tensor([record["solved"] for record in records])


def _budget(eps: float, norm: Norm) -> float:
    return math.floor(eps) if norm.is_count else eps
