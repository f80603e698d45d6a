"""Attacks made on source models and scored on targets. A white-box attack is the case where they are one model."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from epsball.attacks.attack import Attack, describe
from epsball.attacks.edits.heads import Heads
from epsball.core.batch import evenly_spread, rows_where, select
from epsball.core.hashing import digest
from epsball.core.losses import Goal
from epsball.core.threats import Threat
from epsball.data.dataset import Dataset
from epsball.evaluation.aims import NO_AIM, aims_of
from epsball.evaluation.fitting import Fitter
from epsball.evaluation.gallery import Illustrator
from epsball.evaluation.predictions import Predictions
from epsball.evaluation.queries import black_box_attack
from epsball.evaluation.runner import AttackRun, BatchResult, Runner, shared_map
from epsball.evaluation.samples import Samples
from epsball.evaluation.settings import Settings, provenance
from epsball.evaluation.transfer.rates import CELL, cell_rates, paired_differences, warn_of_gaps
from epsball.models.classifier import Classifier
from epsball.models.diagnostics import diagnose, require_same_classes
from epsball.models.model import Model
from epsball.models.shipped.network import Shipped
from epsball.results.outputs import Example
from epsball.results.shards import ShardStore
from epsball.runtime.messages import note, option, require, some_of
from epsball.runtime.progress import Advance, bar

_SHOWN_IMAGES = 4
_SHOWN_ATTACKS = 4
_COSTS = ["distance", "queries", "gradients", "seconds"]
_COLUMNS = ["id", "image", *CELL, "label", "aim", "clean_prediction", "prediction", *_COSTS, "flat"]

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
    """Images are rounded to 8 bits, as a file holds them."""
    illustrated: bool = False

    def check(self) -> None:
        for kind, parts in (("source", self.sources), ("target", self.targets), ("attack", self.attacks)):
            require(bool(parts), "Give at least one source, target and attack.")
            twice = [name for name, count in Counter(part.name for part in parts).items() if count > 1]
            require(not twice, f"The {kind} {some_of(twice)} is given twice.")
        if self.quantize:
            self.threat.for_8_bits()


@dataclass(frozen=True, eq=False)
class _SourceAttack:
    """One row of the table."""

    source: Model
    asked: Attack
    run: AttackRun
    goal: Goal
    """For all the samples."""


@dataclass
class Transfer:
    """A job whose inputs have been checked and whose clean images are classified. `run` does the long work."""

    plan: TransferPlan
    runner: Runner
    classifiers: dict[Model, Classifier]
    clean: dict[Model, Predictions]
    is_attacked: Tensor
    source_attacks: list[_SourceAttack]
    heads: list[Heads]
    """Those in use for `tr`."""
    examples: list[Example] = field(default_factory=list)

    @classmethod
    def prepare(cls, plan: TransferPlan, data: Dataset, settings: Settings, shards: ShardStore) -> "Transfer":
        plan.check()
        first = plan.sources[0]
        samples = replace(Samples.of(data, first, settings.device, settings.batch_size), in_levels=plan.quantize)
        runner = Runner(samples, settings, shards)
        classifiers = _diagnose_all([*plan.sources, *plan.targets], samples.classifier, settings)
        pairs = list(product(plan.sources, plan.attacks))
        bind = partial(runner.attacker, threat=plan.threat, white_box=plan.white_box, quantize=plan.quantize)
        attackers = [
            bind(classifiers[source], _for_access(attack, classifiers[source], plan)) for source, attack in pairs
        ]

        clean = dict(zip(classifiers, runner.classify_clean(list(classifiers.values())), strict=True))
        labels = samples.labels_or(clean[first].most)
        is_attacked = torch.ones_like(labels, dtype=torch.bool)
        for model, predictions in clean.items():
            samples.check_accuracy(model.name, predictions.most == labels, settings)
            is_attacked &= (predictions.most == labels) | (not plan.only_correct)
        require(
            bool(is_attacked.any()) or not plan.only_correct,
            f"There is no image that every model gets right. Leave out {option('only_correct')}.",
        )

        fit = Fitter(samples, labels, plan.heads, runner.cache, runner.hashes)
        source_attacks = []
        for (source, asked), attacker in zip(pairs, attackers, strict=True):
            goal = Goal(labels, aims_of(plan.aim, samples, clean[source]))
            fitted = fit(attacker, goal.targets)
            run = AttackRun(fitted, runner.cache.table_for("adversarial", fitted))
            source_attacks.append(_SourceAttack(source, asked, run, goal))
        return cls(plan, runner, classifiers, clean, is_attacked, source_attacks, list(fit.heads.values()))

    @property
    def attacks(self) -> list[Attack]:
        """As they run, with whatever was fitted for them."""
        return [one.run.attacker.attack for one in self.source_attacks]

    @property
    def image_shape(self) -> torch.Size:
        return self.runner.samples.classifier.example.shape[1:]

    @property
    def inputs(self) -> str:
        """A hash of the pixels, the labels, and which images count."""
        labels = self.source_attacks[0].goal.labels
        table_targets = self.plan.aim is None or self.runner.samples.targets
        return digest(self.runner.hashes, labels, rows_where(self.is_attacked), table_targets)

    def behaviours(self) -> list[str]:
        identities = {model: self.runner.cache.identity(one) for model, one in self.classifiers.items()}
        of_sources = [identities[source].behaviour(with_gradient=True) for source in self.plan.sources]
        return [identity.behaviour() for identity in identities.values()] + of_sources

    def run(self, sink: Sink | None = None) -> tuple[pd.DataFrame, dict[str, Any]]:
        """One row per image and cell, and the summary."""
        pools = [pool[self.is_attacked[pool]] for pool in self.runner.pools() if self.is_attacked[pool].any()]
        shown = [self.source_attacks[at] for at in evenly_spread(len(self.source_attacks), _SHOWN_ATTACKS).tolist()]
        with bar("Attacking", int(self.is_attacked.sum()) * len(self.source_attacks)) as advance:

            def work(task: tuple[Tensor, _SourceAttack]) -> tuple[pd.DataFrame, list[Example]]:
                positions, one = task
                result, tables = self._attack_pool(one, positions, advance)
                if sink is not None:
                    sink(self.runner.samples.ids(positions), self.runner.clean_images(positions), result.images())
                is_shown = self.plan.illustrated and positions is pools[0] and one in shown
                return pd.concat(tables), self._illustrate(one, positions, result, tables) if is_shown else []

            done = shared_map(work, list(product(pools, self.source_attacks)))
        self.examples = [example for _, examples in done for example in examples]
        rows = pd.concat([table for table, _ in done] or [pd.DataFrame(columns=_COLUMNS)], ignore_index=True)
        warn_of_gaps(rows, rows.pop("flat").astype(bool))
        return rows, self._summary(rows)

    def _attack_pool(
        self, one: _SourceAttack, positions: Tensor, advance: Advance
    ) -> tuple[BatchResult, list[pd.DataFrame]]:
        """The result, and its rows for each target."""
        samples = self.runner.samples
        goal = select(one.goal, positions)
        aims = NO_AIM if goal.targets is None else goal.targets
        targets = [self.classifiers[target] for target in self.plan.targets]
        result = self.runner.attack_and_score(one.run, positions, goal, targets, advance)
        common = {
            "id": samples.ids(positions),
            "image": samples.names(positions),
            "source": one.source.name,
            "attack": one.run.attacker.attack.name,
            "label": goal.labels,
            "aim": aims,
            "flat": [row["gradients"] > 0 and not (row["had_gradient"] or row["solved"]) for row in result.records],
            **{name: [record[name] for record in result.records] for name in _COSTS},
        }
        tables = []
        for target, after in zip(self.plan.targets, result.predictions, strict=True):
            before = self.clean[target].most[positions]
            # An image that was wrong to begin with must not be put right by its own model's attack.
            is_mended = (before != goal.labels) & (after == goal.labels) & (goal.labels != aims) & self.plan.white_box
            verdicts = {"target": target.name, "clean_prediction": before, "prediction": before.where(is_mended, after)}
            tables.append(pd.DataFrame(common | verdicts, columns=_COLUMNS))
            if is_mended.any():
                result.images()[is_mended] = self.runner.clean_images(positions)[is_mended]
                tables[-1].loc[is_mended.numpy(), "distance"] = 0
        return result, tables

    def _illustrate(
        self, one: _SourceAttack, positions: Tensor, result: BatchResult, tables: list[pd.DataFrame]
    ) -> list[Example]:
        """The first images that a target gets right, whatever the attack did to them."""
        at = next((index for index, target in enumerate(self.plan.targets) if target is not one.source), 0)
        illustrate = Illustrator(self.classifiers[self.plan.targets[at]], self.runner.samples.class_names)
        adversarial = result.images()
        clean = self.runner.clean_images(positions).to(adversarial)
        return [
            illustrate(
                clean[row.Index],
                adversarial[row.Index],
                row.label,
                (row.clean_prediction, row.prediction),
                image=row.image,
                attack=row.attack,
                source=row.source,
            )
            for row in tables[at][tables[at].clean_prediction == tables[at].label].head(_SHOWN_IMAGES).itertuples()
        ]

    def _summary(self, rows: pd.DataFrame) -> dict[str, Any]:
        groups = dict(list(rows.groupby(CELL, sort=False)))
        cells = []
        for one, target in product(self.source_attacks, self.plan.targets):
            names = {"source": one.source.name, "attack": one.run.attacker.attack.name, "target": target.name}
            about = {"asked": one.asked.name, "white_box": _is_part_of(target, one.source)}
            cells.append(names | about | cell_rates(groups.get(tuple(names.values()), rows)))
        return {
            "images": int(self.is_attacked.sum()),
            "images_read": len(self.is_attacked),
            "labelled": self.runner.samples.labels is not None,
            "cells": cells,
            "differences": paired_differences(rows),
            "attacks": [{"source": one.source.name} | describe(one.run.attacker.attack) for one in self.source_attacks],
            **provenance(self.plan.threat, self.runner.settings, self.source_attacks[0].run.attacker.fast_model),
        }


def _for_access(attack: Attack, classifier: Classifier, plan: TransferPlan) -> Attack:
    """Where only the model's answers can be had, the default attack is one that needs no more."""
    has_only_labels = not classifier.output.has_scores and not isinstance(classifier.model.network, Shipped)
    if not plan.white_box or attack.name != "auto" or not (has_only_labels or classifier.meter):
        return attack
    black_box = black_box_attack(classifier, plan.threat)
    note(f"On {classifier.model.name}, auto is {black_box.name}.")
    return replace(black_box, passes=attack.passes)


def _diagnose_all(models: Sequence[Model], first: Classifier, settings: Settings) -> dict[Model, Classifier]:
    classifiers = {first.model: first}
    for model in models:
        if model not in classifiers:
            classifiers[model] = diagnose(
                model, first.examples, settings.device, settings.batch_size, classes=first.classes
            )
    require_same_classes(list(classifiers.values()), "Transfer")
    return classifiers


def _is_part_of(target: Model, source: Model) -> bool:
    """Whether the attack saw this very model, alone or in an ensemble."""
    seen = (one for one in source.modules() if isinstance(one, Model))
    return any(one.network is target.network and one.defences == target.defences for one in seen)
