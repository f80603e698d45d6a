"""The bookkeeping of a robustness evaluation: who still stands, and what each stage found and cost."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from epsball.attacks.attack import Attack
from epsball.attacks.attacker import Attacker, full_pool_size, pool_size, precision_for
from epsball.attacks.driver import EarlyStop
from epsball.core.batch import chunks
from epsball.core.hashing import digest
from epsball.core.losses import NO_ANSWER, Goal, pick, predictions, rivals
from epsball.core.rng import Rng
from epsball.core.threats import Threat
from epsball.evaluation.cache import ResultCache
from epsball.evaluation.samples import Samples
from epsball.evaluation.settings import Settings
from epsball.models.fast.model import FastModel
from epsball.models.fast.tuning import tune
from epsball.results.shards import Record, ShardStore, ShardTable, as_rows
from epsball.runtime.distributed import process_group
from epsball.runtime.isolation import seed_models
from epsball.runtime.progress import Advance, bar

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


class EvaluationState:
    """Attacks only ever remove images from the survivors, so the result is the worst case for each image."""

    def __init__(self, samples: Samples, settings: Settings, shards: ShardStore, found: Found) -> None:
        self.samples, self.settings, self._found = samples, settings, found
        self.cache = ResultCache(shards)
        self.classifier = classifier = samples.classifier
        self.keeps_images = False
        self.hashes = [""] * len(samples)
        count, width = len(samples), min(RIVALS, classifier.classes - 1)
        self.clean_predictions = torch.empty(count, dtype=torch.long)
        self.labels = torch.empty(count, dtype=torch.long) if samples.labels is None else samples.labels.clone()
        self.rivals = torch.empty(count, width, dtype=torch.long)
        """Each image's most likely other classes."""
        self.gaps = torch.empty(count, width)
        """How far each rival's clean logit lies below the label's."""
        self._classify_clean()
        self.standing = self.clean_predictions == self.labels
        self.broken_by = torch.full((count,), STANDING)
        """An index into `stages`."""
        self.unanswered = self.clean_predictions == NO_ANSWER
        """The scores are not finite, for the clean image or for the one that broke it."""
        self.is_weak_bound = False
        """The attacks that could run, or the gradients that they followed, are known to miss much."""
        self.had_gradient = torch.zeros(count, dtype=torch.bool)
        self.queries = torch.zeros(count, dtype=torch.long)
        self.distances = torch.zeros(count)
        self.stages: list[Stage] = []
        self._calls = 0

    def quick(self, threat: Threat) -> FastModel:
        exact = precision_for(self.settings.precision, threat, self.classifier.example) == "fp32"
        return self.exact if exact else self._tuned

    @cached_property
    def _tuned(self) -> FastModel:
        return tune(self.classifier, self.settings.precision)

    @cached_property
    def exact(self) -> FastModel:
        return tune(self.classifier, "fp32")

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
        fast_model: FastModel,
        positions: Tensor,
        targets: Tensor | None = None,
        early_stop: Callable[[Tensor], EarlyStop] | None = None,
    ) -> Tensor:
        """Runs an attack in the current stage, and returns the best margin for each position.

        A position may appear several times, with different `targets`. `early_stop` gets each pool's positions.
        """
        self._calls += 1  # so that each call gets its own random starts
        attacker = Attacker(fast_model, attack, self._threat, self.settings.seed * 10**6 + self._calls, white_box=True)
        closest, everyone = torch.full((len(positions),), -torch.inf), process_group()
        if attack.search.needs_gradients:
            attacker.check()
        table = self.cache.table_for("stage", attacker)
        pools = torch.arange(len(positions)).split(full_pool_size(self.classifier)) if len(positions) else ()
        with bar(f"{self.stages[-1].name} at {self._threat.label}", len(positions)) as advance:
            for turn in chunks(len(pools), everyone.size):
                waiting = [rows[self.standing[positions[rows]]] for rows in pools[turn]]
                if self.classifier.device.type != "cpu":  # CPUs keep whole pools, to do the same arithmetic in any team
                    waiting = list(torch.cat(waiting).tensor_split(everyone.size))
                done: dict[int, Record] = {}
                for rows in filter(len, everyone.share(waiting)):
                    aims = None if targets is None else targets[rows]
                    results = self._results(attacker, table, positions[rows], aims, early_stop, advance)
                    done |= zip(rows.tolist(), results, strict=True)
                done = dict(chain(*(part.items() for part in everyone.gather(done))))
                for pool in pools[turn]:  # as if one process had taken them in order
                    rows = pool[self.standing[positions[pool]]]
                    results = [done[row] for row in rows.tolist()]
                    closest[rows] = torch.tensor([result["closest"] for result in results])
                    self._record(positions[rows], results)
        return closest

    def _results(
        self,
        attacker: Attacker,
        table: ShardTable,
        pool: Tensor,
        targets: Tensor | None,
        early_stop: Callable[[Tensor], EarlyStop] | None,
        advance: Advance,
    ) -> list[Record]:
        """Each is stored under its own key, so that it is found again however the pools are cut."""
        aims = [None] * len(pool) if targets is None else targets.tolist()
        inputs = zip(pool.tolist(), self.samples.ids(pool).tolist(), self.labels[pool].tolist(), aims, strict=True)
        keys = [digest(self.hashes[at], *rest, self.keeps_images, bool(early_stop)) for at, *rest in inputs]
        stored = [row for key in keys if (row := table.get(key))]
        images = table.images(row["key"] for row in stored if row["pictured"])
        results = {
            row["key"]: row | {"image": images.get(row["key"])}
            for row in stored
            if row["key"] in images or not row["pictured"]
        }
        advance(len(results))
        if missing := [row for row, key in enumerate(keys) if key not in results]:
            goal = Goal(self.labels[pool[missing]], None if targets is None else targets[missing], any_class=True)
            columns = self._run(attacker, pool[missing], goal, early_stop, advance)
            table.add(new := as_rows(columns | {"key": [keys[row] for row in missing]}))
            results |= {row["key"]: row for row in new}
        return [results[key] for key in keys]

    def _run(
        self,
        attacker: Attacker,
        pool: Tensor,
        goal: Goal,
        early_stop: Callable[[Tensor], EarlyStop] | None,
        advance: Advance,
    ) -> dict[str, list[Any]]:
        started, clean, ids = time.perf_counter(), self.samples.images(pool), self.samples.ids(pool)
        seed_models(attacker.seed + int(ids[0]), clean.device)
        outcome = attacker(clean, goal.to(clean.device), ids, advance, early_stop and early_stop(pool))
        self.cache.witness(self.classifier, "adversarial", outcome.images)
        pictured = (outcome.solved & (self.keeps_images | (outcome.solved.cumsum(0) <= _PICTURED))).tolist()
        return {name: values.tolist() for name, values in vars(outcome.count).items()} | {
            "id": ids.tolist(),
            "solved": outcome.solved.tolist(),
            "unanswered": (outcome.solved & (outcome.closest == torch.inf)).tolist(),
            "closest": outcome.closest.float().tolist(),
            "distance": self._threat.distance(outcome.images, clean).tolist(),
            "pictured": pictured,
            "image": [
                image.to("cpu", copy=True) if kept else None
                for image, kept in zip(outcome.images, pictured, strict=True)
            ],
            "seconds": [(time.perf_counter() - started) / len(pool)] * len(pool),
        }

    def _record(self, pool: Tensor, results: list[Record]) -> None:
        stage, found = self.stages[-1], dict[int, Record]()
        for position, result in zip(pool.tolist(), results, strict=True):
            stage.queries += result["queries"]
            stage.gradients += result["gradients"]
            stage.seconds += result["seconds"]
            if result["solved"]:
                found.setdefault(position, result)
        self.had_gradient[pool[torch.tensor([result["had_gradient"] for result in results], dtype=torch.bool)]] = True
        self.queries.index_add_(0, pool, torch.tensor([result["queries"] for result in results], dtype=torch.long))
        broken = sorted(found)
        self.standing[broken], self.broken_by[broken] = False, len(self.stages) - 1
        self.distances[broken] = torch.tensor([found[position]["distance"] for position in broken])
        self.unanswered[broken] = torch.tensor([found[at]["unanswered"] for at in broken], dtype=torch.bool)
        stage.found += len(broken)
        if pictured := [position for position in broken if found[position]["pictured"]]:
            images = torch.stack([found[position]["image"] for position in pictured])
            self._found(torch.tensor(pictured), images.to(self.classifier.device), stage)

    def _classify_clean(self) -> None:
        classifier, done = self.classifier, []
        with bar("Classifying clean images", len(self.samples)) as advance:
            for positions in process_group().share(list(self.samples.pools(pool_size(classifier, len(self.samples))))):
                images = self.samples.images(positions)
                seed_models(self.settings.seed + int(positions[0]), classifier.device)
                logits = classifier.logits_in_batches(images).cpu()
                self.cache.witness(classifier, "clean", images, logits)
                answers = classifier.predict(images).cpu() if classifier.capabilities.random else predictions(logits)
                labels = answers.clamp_min(0) if self.samples.labels is None else self.labels[positions]
                others = rivals(logits, labels, RIVALS)
                gaps = (pick(logits, labels)[:, None] - logits.gather(1, others)).to(self.gaps)
                done.append((positions, answers, labels, others, gaps, self.cache.shards.hashes(images)))
                advance(len(positions))
        for positions, answers, labels, others, gaps, hashes in chain(*process_group().gather(done)):
            self.labels[positions] = labels
            self.clean_predictions[positions], self.rivals[positions], self.gaps[positions] = answers, others, gaps
            self.hashes[int(positions[0]) : int(positions[-1]) + 1] = hashes
