"""The bookkeeping of a robustness evaluation: who still stands, and what each stage found and cost."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from epsball.attacks.attack import Attack
from epsball.attacks.attacker import Attacker, pool_size
from epsball.attacks.driver import Patience
from epsball.evaluation.samples import Samples
from epsball.evaluation.settings import Settings
from epsball.losses import Goal, pick, rivals
from epsball.models.surrogate import Surrogate
from epsball.progress import bar
from epsball.rng import Rng
from epsball.threat import Threat

RIVALS = 9
"""How many other classes are tried as targets, as in AutoAttack."""

STANDING = -1

Found = Callable[[Tensor, Tensor, Tensor, "Stage"], None]
"""Receives the positions, clean images and adversarial images of newly broken images."""


@dataclass
class Stage:
    name: str
    eps: float
    standing: int
    """Images still robust when it began."""
    found: int = 0
    queries: int = 0
    gradients: int = 0
    seconds: float = 0.0


class Siege:
    """Attacks only ever remove images from the survivors, so the result is the worst case for each image."""

    def __init__(self, samples: Samples, settings: Settings, found: Found) -> None:
        self.samples, self.settings, self._found = samples, settings, found
        self.classifier = classifier = samples.classifier
        self._pool = pool_size(classifier.example, classifier.batch_size)
        count, width = len(samples), min(RIVALS, classifier.classes - 1)
        self.clean_predictions = torch.empty(count, dtype=torch.long)
        self.labels = self.clean_predictions if samples.labels is None else samples.labels
        self.rivals = torch.empty(count, width, dtype=torch.long)
        """Each image's most likely other classes."""
        self.gaps = torch.empty(count, width)
        """How far each rival's clean logit lies below the label's."""
        self._classify_clean()
        self.standing = self.clean_predictions == self.labels
        self.broken_by = torch.full((count,), STANDING)
        """An index into `stages`."""
        self.had_slope = torch.zeros(count, dtype=torch.bool)
        self.queries = torch.zeros(count, dtype=torch.long)
        self.stages: list[Stage] = []
        self._calls = 0

    def quick(self, threat: Threat) -> Surrogate:
        precision, delicate = self.settings.precision, threat.is_finer_than_a_level(self.classifier.example.numel())
        return self.exact if precision == "fp32" or (precision == "auto" and delicate) else self._tuned

    @cached_property
    def _tuned(self) -> Surrogate:
        return Surrogate(self.classifier, self.settings.precision)

    @cached_property
    def exact(self) -> Surrogate:
        return Surrogate(self.classifier, "fp32")

    def survivors(self) -> Tensor:
        return self.standing.nonzero()[:, 0]

    def shuffled(self, positions: Tensor, site: str) -> Tensor:
        """An order for `positions` that the seed fixes."""
        draws = Rng.seeded(self.settings.seed, self.samples.ids(positions)).at(site, len(self.stages)).uniform()
        return draws.argsort(stable=True)

    def begin(self, name: str, threat: Threat) -> Stage:
        self.stages.append(Stage(name, threat.eps, int(self.standing.sum())))
        self._threat = threat
        return self.stages[-1]

    def attack(
        self,
        attack: Attack,
        surrogate: Surrogate,
        positions: Tensor,
        targets: Tensor | None = None,
        patience: Callable[[Tensor], Patience] | None = None,
    ) -> Tensor:
        """Runs an attack in the current stage, and returns the best margin for each position.

        A position may appear several times, with different `targets`. `patience` is called with each pool's positions.
        """
        stage, started = self.stages[-1], time.perf_counter()
        self._calls += 1  # so that each call gets its own random starts
        attacker = Attacker(surrogate, attack, self._threat, self.settings.seed * 10**6 + self._calls, white_box=True)
        closest = torch.full((len(positions),), -torch.inf)
        if attack.search.needs_gradients:
            attacker.check()
        with bar(f"{stage.name} at {self._threat.label}", len(positions)) as advance:
            for rows in torch.arange(len(positions)).split(self._pool) if len(positions) else ():
                rows = rows[self.standing[positions[rows]]]
                if len(rows) == 0:
                    continue
                pool = positions[rows]
                clean = self.samples.images(pool)
                goal = Goal(self.labels[pool], None if targets is None else targets[rows], any_class=True)
                outcome = attacker(
                    clean, goal.to(clean.device), self.samples.ids(pool), advance, patience and patience(pool)
                )
                closest[rows] = outcome.closest.cpu().float()
                self.had_slope[pool[outcome.tally.had_slope.cpu()]] = True
                self.queries.index_add_(0, pool, outcome.tally.queries.cpu())
                stage.queries += int(outcome.tally.queries.sum())
                stage.gradients += int(outcome.tally.gradients.sum())
                first = {int(pool[row]): row for row in reversed(outcome.solved.nonzero()[:, 0].tolist())}
                if first:
                    broken, picks = torch.tensor(sorted(first)), [first[position] for position in sorted(first)]
                    self.standing[broken], self.broken_by[broken] = False, len(self.stages) - 1
                    stage.found += len(broken)
                    self._found(broken, clean[picks], outcome.images[picks], stage)
        stage.seconds += time.perf_counter() - started
        return closest

    def _classify_clean(self) -> None:
        classifier = self.classifier
        with bar("Classifying clean images", len(self.samples)) as advance:
            for positions in self.samples.pools(classifier.batch_size):
                images = self.samples.images(positions)
                logits = classifier.exact_logits(images).cpu()
                answers = classifier.predict(images).cpu() if classifier.random else logits.argmax(1)
                self.clean_predictions[positions] = answers
                labels = self.labels[positions]
                self.rivals[positions] = rivals(logits, labels, RIVALS)
                self.gaps[positions] = (
                    pick(logits, labels)[:, None] - logits.gather(1, self.rivals[positions])
                ).float()
                advance(len(positions))
