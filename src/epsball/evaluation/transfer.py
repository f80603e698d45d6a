"""Attacks made on source models and scored on targets. A white-box attack is the case where they are one model."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from epsball.attacks.attack import Attack, describe
from epsball.attacks.attacker import Attacker, pool_size
from epsball.attacks.heads import Heads
from epsball.data.dataset import Dataset, whole_numbers
from epsball.evaluation.fitting import Fitter
from epsball.evaluation.gallery import Example, Illustrator
from epsball.evaluation.rates import CELL, NO_AIM, cell_rates, paired_differences
from epsball.evaluation.samples import Samples
from epsball.evaluation.settings import Settings, provenance
from epsball.losses import Goal
from epsball.messages import require, some_of, unknown, warn
from epsball.models.classifier import Classifier
from epsball.models.model import Model
from epsball.models.surrogate import Surrogate
from epsball.progress import Advance, bar
from epsball.rows import evenly_spread
from epsball.threat import Threat

_SHOWN_IMAGES, _SHOWN_ATTACKS = 4, 4
_COLUMNS = ["id", "image", *CELL, "label", "aim", "clean_prediction", "prediction", "distance", "queries", "gradients"]

Sink = Callable[[Tensor, Tensor, Tensor], None]
"""Receives each pool's image ids, clean images and adversarial images."""


@dataclass(frozen=True)
class Plan:
    sources: Sequence[Model]
    targets: Sequence[Model]
    attacks: Sequence[Attack]
    threat: Threat
    aim: Any = None
    """None, "least-likely", "table", one class, or one class per image."""
    heads: Sequence[Heads] = ()
    only_correct: bool = False
    white_box: bool = False
    rounds: bool = False
    illustrated: bool = False


@dataclass
class _Line:
    """One source and attack: a line of the table."""

    source: Model
    attacker: Attacker
    aims: Tensor | None
    seconds: float = 0.0
    flat: list[str] = field(default_factory=list)
    """Images whose gradient was zero at every step."""


class Transfer:
    """Construction checks everything and classifies the clean images. `run` does the long work."""

    def __init__(self, plan: Plan, data: Dataset, settings: Settings) -> None:
        self._plan, self._settings = plan, settings
        require(bool(plan.sources and plan.targets and plan.attacks), "Give at least one source, target and attack.")
        for kind, parts in (("source", plan.sources), ("target", plan.targets), ("attack", plan.attacks)):
            twice = [name for name, count in Counter(part.name for part in parts).items() if count > 1]
            require(not twice, f"The {kind} {some_of(twice)} is given twice.")
        if plan.rounds:
            plan.threat.for_8_bits()
        first = plan.sources[0]
        self._samples = replace(Samples.of(data, first, settings.device, settings.batch_size), in_levels=plan.rounds)
        self._classifiers = {
            model: self._samples.classifier if model is first else self._companion(model)
            for model in dict.fromkeys([*plan.sources, *plan.targets])
        }
        self._pool = pool_size(self._samples.classifier.example, self._samples.classifier.batch_size)
        self._surrogates: dict[tuple[Model, str], Surrogate] = {}
        attackers = [(source, self._attacker(source, attack)) for source in plan.sources for attack in plan.attacks]
        self._clean, self._least_likely = self._classify_clean()
        self._labels = self._clean[first] if self._samples.labels is None else self._samples.labels
        self._positions = self._positions_to_attack()
        aims, fit = (
            {source: self._aims(source) for source in plan.sources},
            Fitter(self._samples, self._labels, plan.heads),
        )
        self._lines = [_Line(source, fit(one, aims[source]), aims[source]) for source, one in attackers]
        self.heads = list(fit.heads.values())
        self.attacks = [line.attacker.attack for line in self._lines]
        self.examples: list[Example] = []

    @property
    def image_shape(self) -> torch.Size:
        return self._samples.classifier.example.shape[1:]

    def run(self, sink: Sink | None = None) -> tuple[pd.DataFrame, dict[str, Any]]:
        """One row per image and cell, and the summary."""
        parts = []
        with bar("Attacking", len(self._positions) * len(self._lines)) as advance:
            for positions in self._positions.split(self._pool) if len(self._positions) else ():
                clean = self._samples.images(positions)
                for line in self._lines:
                    parts += self._run_line(line, positions, clean, advance, sink)
        rows = pd.concat(parts, ignore_index=True) if parts else pd.DataFrame(columns=_COLUMNS)
        for line in self._lines:
            if line.flat:
                warn(
                    f"The gradient of {line.source.name} stayed zero for {len(line.flat)} images, such as "
                    f"{some_of(line.flat, 2)}, so {line.attacker.attack.name} could not attack them. Try square."
                )
        return rows, self._summary(rows)

    def _companion(self, model: Model) -> Classifier:
        first = self._samples.classifier
        classifier = Classifier(model, first.examples, self._settings.device, self._settings.batch_size)
        require(
            classifier.classes == first.classes,
            f"{model.name} has {classifier.classes} classes and {first.model.name} has {first.classes}. "
            "Transfer needs models with the same classes.",
        )
        return classifier

    def _attacker(self, source: Model, attack: Attack) -> Attacker:
        plan, precision = self._plan, self._settings.precision
        delicate = attack.search.needs_exact_scores or plan.threat.is_finer_than_a_level(self.image_shape.numel())
        precision = "fp32" if precision == "auto" and delicate else precision
        if (source, precision) not in self._surrogates:
            self._surrogates[source, precision] = Surrogate(self._classifiers[source], precision)
        surrogate = self._surrogates[source, precision]
        attacker = Attacker(surrogate, attack, plan.threat, self._settings.seed, plan.white_box, plan.rounds)
        attacker.check()
        return attacker

    def _classify_clean(self) -> tuple[dict[Model, Tensor], dict[Model, Tensor]]:
        """Each model's most and least likely classes. This also finds a damaged file before the long work."""
        most, least = ({model: torch.empty(len(self._samples)).long() for model in self._classifiers} for _ in range(2))
        with bar("Classifying clean images", len(self._samples)) as advance:
            for positions in self._samples.pools(self._pool):
                images = self._samples.images(positions)
                for model, classifier in self._classifiers.items():
                    scores = classifier.verdict(classifier.place(images)).cpu()
                    most[model][positions], least[model][positions] = scores.argmax(1), scores.argmin(1)
                advance(len(positions))
        return most, least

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
            require(aim != "table" or samples.targets is not None, "The data has no column of target classes.")
            return samples.targets if aim == "table" else self._least_likely[source]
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
        self, line: _Line, positions: Tensor, clean: Tensor, advance: Advance, sink: Sink | None
    ) -> list[pd.DataFrame]:
        classifier = line.attacker.surrogate.classifier
        clean, ids, labels = classifier.place(clean), self._samples.ids(positions), self._labels[positions]
        aims = None if line.aims is None else line.aims[positions]
        goal = Goal(labels, aims).to(clean.device)
        started = time.perf_counter()
        outcome = line.attacker(clean, goal, ids, advance)
        images, tally = outcome.images, outcome.tally
        flat = ((tally.gradients > 0) & ~tally.had_slope & ~outcome.solved).cpu()  # which also waits for a GPU
        line.seconds += time.perf_counter() - started
        line.flat += self._samples.names(positions[flat])
        parts = []
        for target in self._plan.targets:
            judge, before = self._classifiers[target], self._clean[target][positions]
            after = judge.predict(judge.place(images)).cpu()
            if self._plan.white_box:  # an image that was wrong to begin with must not be "fixed" by its attack
                fixed = (before != labels) & (after == labels) & (labels != (NO_AIM if aims is None else aims))
                images[fixed], after[fixed] = clean[fixed], before[fixed]
            values = (
                *(ids, self._samples.names(positions), line.source.name, line.attacker.attack.name, target.name),
                *(labels, NO_AIM if aims is None else aims, before, after),
                *(self._plan.threat.distance(images, clean).cpu(), tally.queries.cpu(), tally.gradients.cpu()),
            )
            parts.append(pd.DataFrame(dict(zip(_COLUMNS, values, strict=True))))
        if sink is not None:
            sink(ids, clean, images)
        if self._plan.illustrated and positions[0] == self._positions[0]:
            self._illustrate(line, clean, images, parts)
        return parts

    def _illustrate(self, line: _Line, clean: Tensor, images: Tensor, parts: list[pd.DataFrame]) -> None:
        """The first images that a target gets right, whatever the attack did to them."""
        shown = evenly_spread(len(self._lines), _SHOWN_ATTACKS).tolist()
        if not any(line is self._lines[index] for index in shown):
            return
        at = next((index for index, target in enumerate(self._plan.targets) if target is not line.source), 0)
        illustrate, rows = Illustrator(self._classifiers[self._plan.targets[at]]), parts[at]
        for row in rows[rows.clean_prediction == rows.label].head(_SHOWN_IMAGES).itertuples():
            answers = (row.clean_prediction, row.prediction)
            captions = {"image": row.image, "attack": row.attack, "source": row.source}
            self.examples.append(illustrate(clean[row.Index], images[row.Index], row.label, answers, **captions))

    def _summary(self, rows: pd.DataFrame) -> dict[str, Any]:
        groups = dict(list(rows.groupby(CELL, sort=False)))
        cells = []
        for line in self._lines:
            for target in self._plan.targets:
                key = (line.source.name, line.attacker.attack.name, target.name)
                group = groups.get(key, rows)
                cost = {"seconds": round(line.seconds, 3), "passes": float(group.queries.mean()) if len(group) else 0}
                white_box = {"white_box": target is line.source}
                cells.append(dict(zip(CELL, key, strict=True)) | cell_rates(group) | white_box | cost)
        return {
            "images": len(self._positions),
            "images_read": len(self._samples),
            "labelled": self._samples.labels is not None,
            "cells": cells,
            "differences": paired_differences(rows),
            "attacks": [{"source": line.source.name} | describe(line.attacker.attack) for line in self._lines],
            **provenance(self._plan.threat, self._settings, self._lines[0].attacker.surrogate),
        }
