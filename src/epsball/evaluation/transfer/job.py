"""Attacks made on source models and scored on targets. A white-box attack is the case where they are one model."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import cycle
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from epsball.attacks.attack import Attack, describe
from epsball.attacks.attacker import Attacker, pool_size, precision_for
from epsball.attacks.edits.heads import Heads
from epsball.attacks.searches.compositions import settled
from epsball.core.batch import evenly_spread
from epsball.core.hashing import digest
from epsball.core.losses import NO_ANSWER, Goal
from epsball.core.threats import Threat
from epsball.data.dataset import Dataset, whole_numbers
from epsball.evaluation.cache import ResultCache
from epsball.evaluation.gallery import Illustrator
from epsball.evaluation.lines import Line, Made, Pool
from epsball.evaluation.robustness.doubts import warn_of_no_answer
from epsball.evaluation.samples import Samples
from epsball.evaluation.settings import Settings, provenance
from epsball.evaluation.transfer.fitting import Fitter
from epsball.evaluation.transfer.rates import CELL, NO_AIM, cell_rates, paired_differences
from epsball.evaluation.verdicts import CleanPass, Judges
from epsball.models.classifier import Classifier
from epsball.models.diagnostics import diagnose, require_same_classes
from epsball.models.fast.model import FastModel
from epsball.models.fast.tuning import tune
from epsball.models.model import Model
from epsball.results.outputs import Example
from epsball.results.shards import ShardStore
from epsball.runtime.distributed import process_group
from epsball.runtime.messages import require, some_of, unknown, warn
from epsball.runtime.progress import Advance, bar

_SHOWN_IMAGES, _SHOWN_ATTACKS = 4, 4
_COSTS = ["distance", "queries", "gradients", "seconds", "flat"]
_COLUMNS = ["id", "image", *CELL, "label", "aim", "clean_prediction", "prediction", *_COSTS]

Sink = Callable[[Tensor, Tensor, Tensor], None]
"""Receives each pool's image ids, clean images and adversarial images."""


@dataclass(frozen=True)
class TransferPlan:
    sources: Sequence[Model]
    targets: Sequence[Model]
    attacks: Sequence[Attack]
    threat: Threat
    aim: Any = None
    """None, "least-likely", "table", one class, or one class per image."""
    heads: Sequence[Heads] = ()
    only_correct: bool = False
    white_box: bool = False
    quantize: bool = False
    illustrated: bool = False


class Transfer:
    """Construction checks everything and classifies the clean images. `run` does the long work."""

    def __init__(self, plan: TransferPlan, data: Dataset, settings: Settings, shards: ShardStore) -> None:
        self._plan, self._settings = plan, settings
        self._cache = cache = ResultCache(shards)
        self._judges = Judges(cache, settings.seed)
        require(bool(plan.sources and plan.targets and plan.attacks), "Give at least one source, target and attack.")
        for kind, parts in (("source", plan.sources), ("target", plan.targets), ("attack", plan.attacks)):
            twice = [name for name, count in Counter(part.name for part in parts).items() if count > 1]
            require(not twice, f"The {kind} {some_of(twice)} is given twice.")
        if plan.quantize:
            plan.threat.for_8_bits()
        first = plan.sources[0]
        self._samples = replace(Samples.of(data, first, settings.device, settings.batch_size), in_levels=plan.quantize)
        self._classifiers = {
            model: self._samples.classifier if model is first else self._companion(model)
            for model in dict.fromkeys([*plan.sources, *plan.targets])
        }
        require_same_classes(list(self._classifiers.values()), "Transfer")
        self._pool = pool_size(self._samples.classifier, len(self._samples))
        self._fast_models: dict[tuple[Model, str, bool], FastModel] = {}
        attackers = [(source, self._attacker(source, attack)) for source in plan.sources for attack in plan.attacks]
        clean = CleanPass.of(self._samples, list(self._classifiers.values()), self._judges, self._pool)
        self._hashes = clean.hashes
        self._clean, self._least_likely = (
            {model: clean.answers[one][:, column] for model, one in self._classifiers.items()} for column in (0, 1)
        )
        self._labels = self._clean[first].clamp_min(0) if self._samples.labels is None else self._samples.labels
        self._positions = self._positions_to_attack()
        aims = {source: self._aims(source) for source in plan.sources}
        self.inputs = digest(self._hashes, self._labels, self._positions, plan.aim is None or self._samples.targets)
        """A hash of the pixels, the labels, and which images count."""
        fit = Fitter(self._samples, self._labels, plan.heads, cache, self._hashes)
        self._lines = [Line(source, fit(one, aims[source]), aims[source], cache) for source, one in attackers]
        self.heads = list(fit.heads.values())
        self.attacks = [line.attacker.attack for line in self._lines]
        self.examples: list[Example] = []
        self._examples: list[tuple[int, Example]] = []

    @property
    def image_shape(self) -> torch.Size:
        return self._samples.classifier.example.shape[1:]

    @property
    def behaviours(self) -> list[str]:
        models = [self._cache.identity(classifier).behaviour() for classifier in self._classifiers.values()]
        return models + [
            self._cache.identity(self._classifiers[source]).behaviour(with_gradient=True)
            for source in self._plan.sources
        ]

    def run(self, sink: Sink | None = None) -> tuple[pd.DataFrame, dict[str, Any]]:
        """One row per image and cell, and the summary."""
        parts, attacked = [], torch.zeros(len(self._samples), dtype=torch.bool).index_fill_(0, self._positions, True)
        pools = [pool[attacked[pool]] for pool in self._samples.pools(self._pool) if attacked[pool].any()]
        read = lru_cache(1)(lambda index: self._samples.images(pools[index]))
        tasks = [(index, line) for index in range(len(pools)) for line in self._lines]
        with bar("Attacking", len(self._positions) * len(self._lines)) as advance:
            for order, (index, line) in process_group().share(list(enumerate(tasks))):
                rows = self._run_line(line, pools[index], partial(read, index), advance, sink)
                parts.append((order, rows))
        shares = process_group().gather((parts, self._examples))
        ordered = sorted((part for share in shares for part in share[0]), key=lambda part: part[0])
        self.examples = [one for _, one in sorted((e for share in shares for e in share[1]), key=lambda pair: pair[0])]
        rows = (
            pd.concat([part[1] for part in ordered], ignore_index=True) if ordered else pd.DataFrame(columns=_COLUMNS)
        )
        for (source, attack), flat in rows[rows.pop("flat").astype(bool)].groupby(["source", "attack"], sort=False):
            warn(
                f"The gradient of {source} stayed zero for {flat.id.nunique()} images, such as "
                f"{some_of(flat.image.unique(), 2)}, so {attack} could not attack them. Try square."
            )
        for target, mine in rows.groupby("target", sort=False):
            unanswered = (mine.prediction == NO_ANSWER) | (mine.clean_prediction == NO_ANSWER)
            warn_of_no_answer(target, mine.image[unanswered].unique().tolist())
        return rows, self._summary(rows)

    def _companion(self, model: Model) -> Classifier:
        first = self._samples.classifier
        settings = self._settings
        return diagnose(model, first.examples, settings.device, settings.batch_size, classes=first.classes)

    def _attacker(self, source: Model, attack: Attack) -> Attacker:
        plan, example = self._plan, self._samples.classifier.example
        precision = precision_for(self._settings.precision, plan.threat, example, attack.search.needs_exact_scores)
        key = (source, precision, attack.search.needs_gradients)
        if key not in self._fast_models:
            self._fast_models[key] = tune(self._classifiers[source], *key[1:])
        fast_model = self._fast_models[key]
        attack = settled(attack, fast_model, plan.threat)
        attacker = Attacker(fast_model, attack, plan.threat, self._settings.seed, plan.white_box, plan.quantize)
        attacker.check()
        return attacker

    def _positions_to_attack(self) -> Tensor:
        right = {model: predictions == self._labels for model, predictions in self._clean.items()}
        for model, hits in right.items():
            self._samples.check_accuracy(model.name, hits, self._settings)
        if not self._plan.only_correct:
            return torch.arange(len(self._samples))
        positions = torch.stack(list(right.values())).all(0).nonzero()[:, 0]
        require(len(positions) > 0, "There is no image that every model gets right. Leave out --only-correct.")
        return positions

    def _aims(self, source: Model) -> Tensor | None:
        aim, samples = self._plan.aim, self._samples
        if isinstance(aim, str):
            if aim not in ("least-likely", "table"):
                raise unknown("aim", aim, ["least-likely", "table", "a class number"])
            return samples.table_targets() if aim == "table" else self._least_likely[source]
        if aim is None:
            return None
        given = whole_numbers([aim] * len(samples) if isinstance(aim, int) else aim, len(samples), "targets")
        aims, classes = torch.tensor(given, dtype=torch.long), samples.classifier.classes
        outside = ((aims < 0) | (aims >= classes)).nonzero()[:, 0]
        require(
            len(outside) == 0, f"The targets of images {some_of(samples.names(outside))} are not 0 to {classes - 1}."
        )
        return aims

    def _run_line(
        self, line: Line, positions: Tensor, clean: Callable[[], Tensor], advance: Advance, sink: Sink | None
    ) -> pd.DataFrame:
        plan, ids, labels = self._plan, self._samples.ids(positions), self._labels[positions]
        aims = None if line.aims is None else line.aims[positions]
        made = Made(
            line, Pool(ids, [self._hashes[at] for at in positions.tolist()], Goal(labels, aims), clean), advance
        )
        judges, hashes = [self._classifiers[target] for target in plan.targets], [row["hash"] for row in made.rows]
        answers = self._judges(judges, "adversarial", hashes, lambda: made.images, int(ids[0]))
        common = {"id": ids, "image": self._samples.names(positions), "label": labels}
        common |= {"source": line.source.name, "attack": line.attacker.attack.name}
        common |= {"aim": NO_AIM if aims is None else aims} | {
            name: [row[name] for row in made.rows] for name in _COSTS
        }
        parts = []
        for target, answer in zip(plan.targets, answers, strict=True):
            before, after = self._clean[target][positions], answer[:, 0]
            # An image that was wrong to begin with must not be "fixed" by its own model's attack.
            fixed = (before != labels) & (after == labels) & (labels != common["aim"]) & plan.white_box
            verdicts = {"target": target.name, "clean_prediction": before, "prediction": after.where(~fixed, before)}
            parts.append(pd.DataFrame(common | verdicts, columns=_COLUMNS))
            if fixed.any():
                made.images[fixed], parts[-1].loc[fixed.numpy(), "distance"] = clean()[fixed], 0
        if sink is not None:
            sink(ids, clean(), made.images)
        shown = [self._lines[index] for index in evenly_spread(len(self._lines), _SHOWN_ATTACKS).tolist()]
        if plan.illustrated and positions[0] == self._positions[0] and line in shown:
            self._illustrate(line, clean(), made.images, parts)
        return pd.concat(parts)

    def _illustrate(self, line: Line, clean: Tensor, images: Tensor, parts: list[pd.DataFrame]) -> None:
        """The first images that a target gets right, whatever the attack did to them."""
        at = next((index for index, target in enumerate(self._plan.targets) if target is not line.source), 0)
        illustrate, rows = Illustrator(self._classifiers[self._plan.targets[at]], self._samples.class_names), parts[at]
        for row in rows[rows.clean_prediction == rows.label].head(_SHOWN_IMAGES).itertuples():
            answers = (row.clean_prediction, row.prediction)
            captions = {"image": row.image, "attack": row.attack, "source": row.source}
            example = illustrate(clean[row.Index].to(images), images[row.Index], row.label, answers, **captions)
            self._examples.append((self._lines.index(line), example))

    def _summary(self, rows: pd.DataFrame) -> dict[str, Any]:
        groups = dict(list(rows.groupby(CELL, sort=False)))
        cells = []
        for line, asked in zip(self._lines, cycle(self._plan.attacks)):
            for target in self._plan.targets:
                key = (line.source.name, line.attacker.attack.name, target.name)
                group = groups.get(key, rows)
                cost = {
                    "seconds": round(float(group.seconds.sum()), 3),
                    "passes": float(group.queries.mean()) if len(group) else 0,
                }
                about = {"asked": asked.name, "white_box": _is_part_of(target, line.source)}
                cells.append(dict(zip(CELL, key, strict=True)) | cell_rates(group) | about | cost)
        return {
            "images": len(self._positions),
            "images_read": len(self._samples),
            "labelled": self._samples.labels is not None,
            "cells": cells,
            "differences": paired_differences(rows),
            "attacks": [{"source": line.source.name} | describe(line.attacker.attack) for line in self._lines],
            **provenance(self._plan.threat, self._settings, self._lines[0].attacker.fast_model),
        }


def _is_part_of(target: Model, source: Model) -> bool:
    """Whether the attack saw this very model, alone or in an ensemble."""
    seen = (one for one in source.modules() if isinstance(one, Model))
    return any(one.network is target.network and one.defences == target.defences for one in seen)
