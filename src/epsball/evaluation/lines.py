"""One attack on one source, run on a pool of images unless its results are stored."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from epsball.attacks.attacker import Attacker
from epsball.core.batch import select
from epsball.core.hashing import digest
from epsball.core.losses import Goal
from epsball.core.threats import LEVELS
from epsball.evaluation.cache import ResultCache
from epsball.models.model import Model
from epsball.results.shards import Record, as_rows
from epsball.runtime.isolation import seed_models
from epsball.runtime.progress import Advance


@dataclass(frozen=True)
class Pool:
    ids: Tensor
    hashes: Sequence[str]
    goal: Goal
    clean: Callable[[], Tensor]


class Line:
    def __init__(self, source: Model, attacker: Attacker, aims: Tensor | None, cache: ResultCache) -> None:
        self.source, self.attacker, self.aims = source, attacker, aims
        self.shards, self.table = cache.shards, cache.table_for("adversarial", attacker)


class Made:
    """A line's results for a pool. Stored images are read only if they are asked for."""

    def __init__(self, line: Line, pool: Pool, advance: Advance) -> None:
        self._line, self._pool = line, pool
        aims = pool.goal.labels if pool.goal.targets is None else pool.goal.targets
        about = zip(pool.ids.tolist(), pool.hashes, pool.goal.labels.tolist(), aims.tolist(), strict=True)
        self._keys = [digest(*parts, line.aims is None) for parts in about]
        self._new: dict[str, Tensor] = {}
        self._rows = {key: row for key in self._keys if (row := line.table.get(key))}
        advance(len(self._rows))
        self._attack([index for index, key in enumerate(self._keys) if key not in self._rows], advance)

    @property
    def rows(self) -> list[Record]:
        return [self._rows[key] for key in self._keys]

    @cached_property
    def images(self) -> Tensor:
        classifier = self._line.attacker.fast_model.classifier
        stored = self._line.table.images(key for key in self._keys if key not in self._new)
        lost = [index for index, key in enumerate(self._keys) if key not in self._new and key not in stored]
        self._attack(lost, lambda amount: None)
        return torch.stack(
            [self._new[key] if key in self._new else classifier.place(stored[key]) for key in self._keys]
        )

    def _attack(self, indices: list[int], advance: Advance) -> None:
        if not indices:
            return
        attacker, pool, picks = self._line.attacker, self._pool, torch.tensor(indices)
        classifier = attacker.fast_model.classifier
        clean, ids = classifier.place(pool.clean()[picks]), pool.ids[picks]
        seed_models(attacker.seed + int(ids[0]), classifier.device)
        started = time.perf_counter()
        outcome = attacker(clean, select(pool.goal, picks).to(clean.device), ids, advance)
        images, count = outcome.images, outcome.count
        columns: dict[str, Any] = {
            "flat": ((count.gradients > 0) & ~count.had_gradient & ~outcome.solved).tolist(),  # which waits for a GPU
            "seconds": [(time.perf_counter() - started) / len(ids)] * len(ids),
            "key": [self._keys[index] for index in indices],
            "id": ids.tolist(),
            "hash": self._line.shards.hashes(images),
            "distance": attacker.threat.distance(images, clean).tolist(),
            "queries": count.queries.tolist(),
            "gradients": count.gradients.tolist(),
            "image": (images * LEVELS).round_().byte() if attacker.quantize else images,
        }
        rows = as_rows(columns)
        self._line.table.add(rows)
        self._rows |= {row["key"]: row for row in rows}
        self._new |= {row["key"]: image for row, image in zip(rows, images, strict=True)}
