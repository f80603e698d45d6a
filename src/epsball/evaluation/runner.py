"""The one runner: it classifies the clean images, and then looks up, seeds, attacks, times and stores each pool.

`attack`, `transfer`, `evaluate`, `distance` and training's validation differ only in which pools they hand it.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any, Literal

import torch
from torch import Tensor

from epsball.attacks.attack import Attack
from epsball.attacks.attacker import Attacker, pool_size, precision_for
from epsball.attacks.driver import EarlyStop, Outcome
from epsball.attacks.searches.minimising.base import Minimising
from epsball.core.batch import rows_where, select
from epsball.core.hashing import digest
from epsball.core.losses import Goal
from epsball.core.threats import LEVELS, Threat
from epsball.data.dataset import Dataset
from epsball.evaluation.cache import ResultCache
from epsball.evaluation.predictions import CachedPredictor, Predictions
from epsball.evaluation.queries import book, keeping_answers, within_limit
from epsball.evaluation.samples import Samples
from epsball.evaluation.settings import Settings
from epsball.models.classifier import Classifier
from epsball.models.fast.tuning import tune
from epsball.models.model import Model
from epsball.results.shards import Record, ShardStore, ShardTable, as_rows
from epsball.runtime.distributed import process_group
from epsball.runtime.isolation import seed_models
from epsball.runtime.progress import Advance, bar, ignore

Kept = Literal["all", "solved", "a few solved"]
"""Which of an attack's images are kept with its records."""


_A_FEW = 2
_STREAMS_APART = 2**32


@dataclass(frozen=True, eq=False)
class AttackRun:
    """An attack on one model, with the table that holds its results."""

    attacker: Attacker
    table: ShardTable
    kept: Kept = "all"
    early_stop: Callable[[Tensor], EarlyStop] | None = None
    """Gets the positions of each pool."""


class Runner:
    """Images are addressed by their position in the samples."""

    def __init__(self, samples: Samples, settings: Settings, shards: ShardStore, inspect: bool = False) -> None:
        self.samples = samples
        self.settings = settings
        self.cache = ResultCache(shards)
        self.hashes = [""] * len(samples)
        """Of each clean image's pixels, once they have been classified."""
        self.fast_model = cache(partial(tune, inspect=inspect))
        self._predictor = CachedPredictor(self.cache, settings.seed)
        # Every attack of a job takes the same pool in turn.
        self._read = lru_cache(1)(lambda positions: samples.images(torch.tensor(positions)))

    @classmethod
    def inspecting(cls, model: Model, data: Dataset, settings: Settings, shards: ShardStore) -> "Runner":
        """For a job that measures one model, and so looks closely for hidden gradients."""
        samples = Samples.of(data, model, settings.device, settings.batch_size).remembering()
        return cls(samples, settings, shards, inspect=True)

    @property
    def inputs(self) -> str:
        """A hash of the pixels and labels."""
        return digest(self.hashes, self.samples.labels)

    def describe_inputs(self) -> dict[str, Any]:
        """What a summary says of the images, so that `compare` can tell whether two results share them."""
        names = self.samples.names(torch.arange(len(self.samples)))
        return {
            "shape": list(self.samples.classifier.example.shape[1:]),
            "pixels": digest(sorted(zip(names, self.hashes, strict=True))),
        }

    def behaviours(self) -> list[str]:
        return [self.cache.identity(self.samples.classifier).behaviour(with_gradient=True)]

    def pools(self) -> list[Tensor]:
        return list(self.samples.pools(pool_size(self.samples.classifier, len(self.samples))))

    def clean_images(self, positions: Tensor) -> Tensor:
        return self._read(tuple(positions.tolist()))

    def classify_clean(self, classifiers: Sequence[Classifier]) -> list[Predictions]:
        """It reads every image, which also finds a damaged file before the long work."""
        with bar("Classifying clean images", len(self.samples)) as advance:

            def classify(positions: Tensor) -> tuple[list[str], list[list[Record]]]:
                read_images = partial(self.clean_images, positions)
                hashes = self.cache.shards.hashes(read_images())
                answers = self._predictor(classifiers, "clean", hashes, read_images, self._first_id(positions))
                advance(len(positions))
                return hashes, answers

            pools = shared_map(classify, self.pools())
        self.hashes = [pixels for hashes, _ in pools for pixels in hashes]
        return [
            Predictions.of([record for _, answers in pools for record in answers[index]], classifier.classes)
            for index, classifier in enumerate(classifiers)
        ]

    def checked_clean(self) -> Predictions:
        """The answers of the samples' own model, unless they are near chance."""
        samples = self.samples
        (clean,) = self.classify_clean([samples.classifier])
        samples.check_accuracy(
            samples.classifier.model.name, clean.most == samples.labels_or(clean.most), self.settings
        )
        return clean

    def precision(self, threat: Threat, needs_exact_scores: bool = False) -> str:
        return precision_for(self.settings.precision, threat, self.samples.classifier.example, needs_exact_scores)

    def attacker(
        self,
        classifier: Classifier,
        attack: Attack,
        threat: Threat,
        *,
        white_box: bool,
        quantize: bool = False,
        runs: int = 1,
    ) -> Attacker:
        """The attack as it runs on this model. Raises if it cannot. Under a limit, `runs` share the queries."""
        search = attack.search
        precision = precision_for(self.settings.precision, threat, classifier.example, search.needs_exact_scores)
        fast_model = self.fast_model(classifier, precision, search.needs_gradients)
        settled = within_limit(attack.settled(fast_model, threat), classifier, quantize, runs)
        attacker = Attacker(fast_model, settled, threat, self.settings.seed, white_box, quantize)
        attacker.check()
        return attacker

    def attack(
        self,
        run: AttackRun,
        positions: Tensor,
        goal: Goal,
        advance: Advance = ignore,
        *,
        restarts: Tensor | None = None,
        with_images: bool = True,
    ) -> list[Record]:
        """A record for each position, which is found again however the pools are cut.

        A new record has its "image" if that is kept. A stored one has it only `with_images`. A position that is
        given several times gets other random draws for each of its numbers in `restarts`.
        """
        streams = self.samples.ids(positions) + (0 if restarts is None else restarts * _STREAMS_APART)
        keys = self._keys(run, positions, goal, streams)
        records = {key: record for key in keys if (record := run.table.get(key))}
        if with_images:
            images = run.table.images(key for key, record in records.items() if record["has_image"])
            intact = [key for key, record in records.items() if key in images or not record["has_image"]]
            records = {key: records[key] | {"image": images.get(key)} for key in intact}
        advance(len(records))
        if missing := [index for index, key in enumerate(keys) if key not in records]:
            columns = self._compute(run, *select((positions, goal, streams), torch.tensor(missing)), advance)
            new = as_rows(columns | {"key": [keys[index] for index in missing]})
            run.table.add(new)
            records |= {record["key"]: record for record in new}
        return [records[key] for key in keys]

    def attack_and_score(
        self, run: AttackRun, positions: Tensor, goal: Goal, targets: Sequence[Classifier], advance: Advance = ignore
    ) -> "BatchResult":
        """Stored images are read only if a target has not seen them, or the caller asks for them."""
        records = self.attack(run, positions, goal, advance, with_images=False)

        @cache
        def images() -> Tensor:
            whole = records if all("image" in record for record in records) else self.attack(run, positions, goal)
            classifier = run.attacker.fast_model.classifier
            return torch.stack([classifier.place(record["image"]) for record in whole])

        hashes = [record["hash"] for record in records]
        answers = self._predictor(targets, "adversarial", hashes, images, self._first_id(positions))
        return BatchResult(records, [torch.tensor([record["most"] for record in one]) for one in answers], images)

    def _keys(self, run: AttackRun, positions: Tensor, goal: Goal, streams: Tensor) -> list[str]:
        """With the table's own name, they cover everything that a result depends on."""
        pixels = [self.hashes[position] for position in positions.tolist()]
        targets = [None] * len(positions) if goal.targets is None else goal.targets.tolist()
        per_image = zip(streams.tolist(), pixels, goal.labels.tolist(), targets, strict=True)
        return [digest(*parts, goal.any_class, run.kept, run.early_stop is None) for parts in per_image]

    def _compute(
        self, run: AttackRun, positions: Tensor, goal: Goal, streams: Tensor, advance: Advance
    ) -> dict[str, list[object]]:
        attacker = run.attacker
        classifier = attacker.fast_model.classifier
        clean = classifier.place(self.clean_images(positions))
        ids = self.samples.ids(positions)
        goal = goal.to(clean.device)
        seed_models(attacker.seed + int(ids[0]), clean.device)
        started = time.perf_counter()
        calls = classifier.meter.calls if classifier.meter else 0
        with keeping_answers(classifier, self.cache):
            outcome = attacker(clean, goal, streams, advance, run.early_stop and run.early_stop(positions))
        solved = outcome.solved
        search = attacker.attack.search
        is_verified = isinstance(search, Minimising) or (attacker.white_box and search.stops_early)
        if run.kept != "all" and not is_verified and len(rest := rows_where(~solved)):
            solved[rest] = select(goal, rest).is_reached_by(classifier.predict(outcome.images[rest]))
        book(classifier, outcome.count.queries, since=calls)
        columns = {
            "id": ids,
            "solved": solved,
            "closest": outcome.closest.float(),
            "distance": attacker.threat.distance(outcome.images, clean),
            "has_image": _are_kept(run.kept, solved),
            **vars(outcome.count),
        }
        listed = {name: values.tolist() for name, values in columns.items()}  # which waits for a GPU
        listed["seconds"] = [(time.perf_counter() - started) / len(ids)] * len(ids)
        return listed | self._image_columns(run, outcome, listed["has_image"])

    def _image_columns(self, run: AttackRun, outcome: Outcome, has_image: list[bool]) -> dict[str, list[object]]:
        images = (outcome.images * LEVELS).round_().byte() if run.attacker.quantize else outcome.images
        if run.kept == "all":
            return {"image": list(images), "hash": [*self.cache.shards.hashes(outcome.images)]}
        # Copies, so that a few images do not hold on to their whole pool.
        pairs = zip(images, has_image, strict=True)
        return {"image": [image.to("cpu", copy=True) if is_kept else None for image, is_kept in pairs]}

    def _first_id(self, positions: Tensor) -> int:
        return int(self.samples.ids(positions[:1]))


@dataclass(frozen=True)
class BatchResult:
    """One attack's results for one pool."""

    records: list[Record]
    predictions: list[Tensor]
    """Each target's, for the adversarial images."""
    images: Callable[[], Tensor]


def _are_kept(kept: Kept, solved: Tensor) -> Tensor:
    if kept == "all":
        return torch.ones_like(solved)
    return solved if kept == "solved" else solved & (solved.cumsum(0) <= _A_FEW)


def shared_map[Item, Result](work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Each process does its share of the work, and all get all the results, in the order of the items."""
    group = process_group()
    shares = group.gather([work(item) for item in group.share(items)])
    return [shares[index % len(shares)][index // len(shares)] for index in range(len(items))]
