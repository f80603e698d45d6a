"""The bookkeeping of a robustness evaluation: who still stands, and what each stage found and cost."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, compress

import torch
from torch import Tensor

from epsball.attacks.attack import Attack
from epsball.attacks.attacker import Attacker, pool_size, precision_for
from epsball.attacks.driver import Patience
from epsball.evaluation.lines import table_for
from epsball.evaluation.samples import Samples
from epsball.evaluation.settings import Settings
from epsball.losses import Goal, pick, rivals
from epsball.models.runtime import seed_models
from epsball.models.surrogate import Surrogate
from epsball.progress import Advance, bar
from epsball.rng import Rng
from epsball.rows import chunks
from epsball.shards import Row, Shards, Table, as_rows, digest
from epsball.team import team
from epsball.threat import Threat

RIVALS = 9
"""How many other classes are tried as targets, as in AutoAttack."""

STANDING = -1

_PICTURED = 2
"""Images that are stored from each pool, for the report, where not all of them are wanted."""

Found = Callable[[Tensor, Tensor, "Stage"], None]
"""Receives the positions and adversarial images of newly broken images."""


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

    def __init__(self, samples: Samples, settings: Settings, shards: Shards, found: Found) -> None:
        self.samples, self.settings, self._shards, self._found = samples, settings, shards, found
        self.classifier = classifier = samples.classifier
        self.keeps_images = False
        self._pool = pool_size(classifier, len(samples))
        self.hashes = [""] * len(samples)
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
        self.distances = torch.zeros(count)
        self.stages: list[Stage] = []
        self._calls = 0

    def quick(self, threat: Threat) -> Surrogate:
        exact = precision_for(self.settings.precision, threat, self.classifier.example) == "fp32"
        return self.exact if exact else self._tuned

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
        self._calls += 1  # so that each call gets its own random starts
        attacker = Attacker(surrogate, attack, self._threat, self.settings.seed * 10**6 + self._calls, white_box=True)
        closest, everyone = torch.full((len(positions),), -torch.inf), team()
        if attack.search.needs_gradients:
            attacker.check()
        table = table_for(attacker, self._shards, "stage")
        pools = torch.arange(len(positions)).split(self._pool) if len(positions) else ()
        with bar(f"{self.stages[-1].name} at {self._threat.label}", len(positions)) as advance:
            for turn in chunks(len(pools), everyone.size):
                done = []
                for rows in everyone.share(pools[turn]):
                    if len(rows := rows[self.standing[positions[rows]]]):
                        aims = None if targets is None else targets[rows]
                        done.append((rows, self._run(attacker, table, positions[rows], aims, patience, advance)))
                for rows, results in chain(*everyone.gather(done)):
                    alive = self.standing[positions[rows]]  # another process may have broken one meanwhile
                    results = list(compress(results, alive.tolist()))
                    closest[rows[alive]] = torch.tensor([result["closest"] for result in results])
                    self._record(positions[rows[alive]], results)
        return closest

    def _run(
        self,
        attacker: Attacker,
        table: Table,
        pool: Tensor,
        targets: Tensor | None,
        patience: Callable[[Tensor], Patience] | None,
        advance: Advance,
    ) -> list[Row]:
        """One pool's results, which are stored and found again as a whole."""
        ids, labels = self.samples.ids(pool), self.labels[pool]
        key = digest([self.hashes[at] for at in pool.tolist()], ids, labels, targets, self.keeps_images, bool(patience))
        keys = [f"{key}-{row}" for row in range(len(pool))]
        if stored := [row for key in keys if (row := table.get(key))]:
            images = table.images(row["key"] for row in stored if row["pictured"])
            if len(images) == sum(row["pictured"] for row in stored):
                advance(len(pool))
                return [row | {"image": images.get(row["key"])} for row in stored]
        started, clean = time.perf_counter(), self.samples.images(pool)
        seed_models(attacker.seed + int(ids[0]), clean.device)
        goal = Goal(labels, targets, any_class=True).to(clean.device)
        outcome = attacker(clean, goal, ids, advance, patience and patience(pool))
        pictured = (outcome.solved & (self.keeps_images | (outcome.solved.cumsum(0) <= _PICTURED))).tolist()
        columns = {name: values.tolist() for name, values in vars(outcome.tally).items()} | {
            "key": keys,
            "id": ids.tolist(),
            "solved": outcome.solved.tolist(),
            "closest": outcome.closest.float().tolist(),
            "distance": self._threat.distance(outcome.images, clean).tolist(),
            "pictured": pictured,
            "image": [
                image.to("cpu", copy=True) if kept else None
                for image, kept in zip(outcome.images, pictured, strict=True)
            ],
            "seconds": [(time.perf_counter() - started) / len(pool)] * len(pool),
        }
        table.add(results := as_rows(columns))
        return results

    def _record(self, pool: Tensor, results: list[Row]) -> None:
        stage, found = self.stages[-1], dict[int, Row]()
        for position, result in zip(pool.tolist(), results, strict=True):
            stage.queries += result["queries"]
            stage.gradients += result["gradients"]
            stage.seconds += result["seconds"]
            if result["solved"]:
                found.setdefault(position, result)
        self.had_slope[pool[torch.tensor([result["had_slope"] for result in results], dtype=torch.bool)]] = True
        self.queries.index_add_(0, pool, torch.tensor([result["queries"] for result in results], dtype=torch.long))
        broken = sorted(found)
        self.standing[broken], self.broken_by[broken] = False, len(self.stages) - 1
        self.distances[broken] = torch.tensor([found[position]["distance"] for position in broken])
        stage.found += len(broken)
        if pictured := [position for position in broken if found[position]["pictured"]]:
            images = torch.stack([found[position]["image"] for position in pictured])
            self._found(torch.tensor(pictured), images.to(self.classifier.device), stage)

    def _classify_clean(self) -> None:
        classifier, done = self.classifier, []
        with bar("Classifying clean images", len(self.samples)) as advance:
            for positions in team().share(list(self.samples.pools(self._pool))):
                images = self.samples.images(positions)
                seed_models(self.settings.seed + int(positions[0]), classifier.device)
                logits = classifier.logits_in_batches(images).cpu()
                answers = classifier.predict(images).cpu() if classifier.random else logits.argmax(1)
                labels = answers if self.samples.labels is None else self.labels[positions]
                others = rivals(logits, labels, RIVALS)
                gaps = (pick(logits, labels)[:, None] - logits.gather(1, others)).float()
                done.append((positions, answers, others, gaps, self._shards.hashes(images)))
                advance(len(positions))
        for positions, answers, others, gaps, hashes in chain(*team().gather(done)):
            self.clean_predictions[positions], self.rivals[positions], self.gaps[positions] = answers, others, gaps
            self.hashes[int(positions[0]) : int(positions[-1]) + 1] = hashes
