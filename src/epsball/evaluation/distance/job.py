"""The smallest change that fools a model, for each image of a data set."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from epsball.attacks.attack import Attack, describe
from epsball.attacks.attacker import Attacker
from epsball.attacks.catalogue import label_attack
from epsball.core.batch import chunks, rows_where, select
from epsball.core.losses import Goal
from epsball.core.threats import Norm
from epsball.evaluation.aims import NO_AIM, aims_of
from epsball.evaluation.distance.pool import Pool
from epsball.evaluation.distance.summary import summarise
from epsball.evaluation.doubts import doubts, warn_of_black_box
from epsball.evaluation.fitting import Fitter
from epsball.evaluation.gallery import Illustrator
from epsball.evaluation.predictions import Predictions
from epsball.evaluation.runner import Runner, shared_map
from epsball.evaluation.settings import provenance
from epsball.results.outputs import Example
from epsball.runtime.distributed import process_group
from epsball.runtime.messages import note, option, require, some_of, warn
from epsball.runtime.progress import Advance, bar

_SHOWN_IMAGES = 6


@dataclass
class Distance:
    """A job whose inputs have been checked and whose clean images are classified. `run` does the long work."""

    runner: Runner
    clean: Predictions
    goal: Goal
    norm: Norm
    """With a ball that holds every image."""
    attackers: list[Attacker]
    is_black_box: bool
    """The model's own gradients, or close ones, are not to be had."""
    _most_fragile: list[tuple[float, int, Tensor]] = field(default_factory=list)

    @classmethod
    def prepare(cls, runner: Runner, norm: Norm, attacks: Sequence[Attack], aim: Any) -> "Distance":
        samples = runner.samples
        classifier = samples.classifier
        clean = runner.checked_clean()
        goal = Goal(samples.labels_or(clean.most), aims_of(aim, samples, clean))
        norm = norm.unbounded(classifier.example)
        model = runner.fast_model(classifier, runner.precision(norm, needs_exact_scores=True), classifier.meter is None)
        has_gradients = model.capabilities.offers("gradients")
        if is_black_box := not has_gradients or model.is_guess:
            warn_of_black_box(classifier, "the true distances may be much smaller")
        if is_black_box and [attack.name for attack in attacks] == ["nearest"]:
            on_labels = label_attack(norm)
            refusal = f"With {option('queries')}, distance works under linf and l2."
            require(on_labels is not None or classifier.meter is None, refusal)
            attacks = [*(attacks if has_gradients and classifier.output.has_scores else []), *filter(None, [on_labels])]
        fit = Fitter(samples, goal.labels, (), runner.cache, runner.hashes)
        bind = partial(runner.attacker, classifier, threat=norm, white_box=False, runs=len(attacks))
        attackers = [fit(bind(attack), goal.targets) for attack in attacks]
        if (other := model.second_opinion) is not None:
            note(f"{model.name} was attacked with both its own and its repaired gradients.")
            attackers += [replace(one, fast_model=other) for one in attackers if one.attack.search.needs_gradients]
        return cls(runner, clean, goal, norm, attackers, is_black_box)

    def run(self, keep: Callable[[Tensor, Tensor], None]) -> tuple[pd.DataFrame, dict[str, Any]]:
        samples = self.runner.samples
        is_waiting = ~self.goal.is_reached_by(self.clean.most)
        distances = torch.where(is_waiting, torch.inf, 0)
        queries = torch.zeros_like(self.goal.labels)
        found_by = pd.Series([None] * len(samples), dtype=object)
        is_misled = False
        pools = [waiting for pool in self.runner.pools() if len(waiting := pool[is_waiting[pool]])]
        with bar(f"Smallest changes under {self.norm.norm}", int(is_waiting.sum())) as advance:
            for turn in chunks(len(pools), process_group().size):
                for pool in shared_map(lambda positions: self._search(positions, advance), pools[turn]):
                    distances[pool.positions], queries[pool.positions] = pool.distances, pool.queries
                    found_by[pool.positions.tolist()] = pool.found_by
                    is_misled |= pool.is_misled
                    self._keep(pool, keep)

        everything = torch.arange(len(samples))
        rows = pd.DataFrame(
            {
                "id": samples.ids(everything),
                "image": samples.names(everything),
                "label": self.goal.labels,
                "aim": NO_AIM if self.goal.targets is None else self.goal.targets,
                "clean_prediction": self.clean.most,
                "distance": distances,
                "found_by": found_by,
                "queries": queries,
            }
        )
        return rows, self._summary(rows, is_misled)

    def examples(self) -> list[Example]:
        """The most fragile images."""
        samples, classifier = self.runner.samples, self.runner.samples.classifier
        illustrate = Illustrator(classifier, samples.class_names)
        examples = []
        for distance, row, image in self._most_fragile:
            position, adversarial = torch.tensor([row]), classifier.place(image[None])
            answers = (int(self.clean.most[row]), int(classifier.predict(adversarial)))
            label, name = int(self.goal.labels[row]), samples.names(position)[0]
            example = illustrate(samples.images(position)[0], adversarial[0], label, answers, image=name)
            examples.append(replace(example, captions=example.captions | {"distance": distance}))
        return examples

    def _search(self, positions: Tensor, advance: Advance) -> Pool:
        pool = Pool.of(positions, select(self.goal, positions))
        for attacker in self.attackers:
            pool.minimise(self.runner, attacker, self.clean.rivals, lambda done: advance(done / len(self.attackers)))
        classifier = self.runner.samples.classifier
        # On a random model, Square keeps whichever square drew the luckiest noise.
        if classifier.meter is None and not (self.attackers and classifier.capabilities.random):
            if not self.is_black_box:
                pool.probe(self.runner, self.norm)
            can_gain = pool.is_misled or (self.is_black_box and classifier.output.has_scores)
            pool.descend(self.runner, self.norm, pool.distances.isinf() | can_gain)
        advance(0 if self.attackers else len(positions))
        return pool

    def _keep(self, pool: Pool, keep: Callable[[Tensor, Tensor], None]) -> None:
        if rows := sorted(pool.images):
            keep(pool.positions[rows], torch.stack([pool.images[row] for row in rows]))
        new = [(float(pool.distances[row]), int(pool.positions[row]), pool.images[row]) for row in rows]
        self._most_fragile = heapq.nsmallest(_SHOWN_IMAGES, [*self._most_fragile, *new], key=lambda one: one[:2])

    def _summary(self, rows: pd.DataFrame, is_misled: bool) -> dict[str, Any]:
        runner, samples = self.runner, self.runner.samples
        if is_misled:
            warn(
                "Square, a black-box attack, found changes half as large as the gradients had. They are misleading or "
                "masked, so the true distances may be smaller still."
            )
        missing = rows_where(torch.tensor(rows.distance.to_numpy()).isinf())
        if len(missing):
            examples = some_of(samples.names(missing), 3)
            warn(f"Nothing was found for {len(missing)} images, which count as safe: {examples}.")
        model = self.attackers[0].fast_model if self.attackers else runner.fast_model(samples.classifier, "fp32", False)
        about = provenance(self.norm, runner.settings, model)
        attacks = {attacker.attack.name: describe(attacker.attack) for attacker in self.attackers}
        return {
            "labelled": samples.labels is not None,
            "targeted": self.goal.targets is not None,
            **summarise(rows, self.norm.norm, samples.class_names),
            "doubts": doubts(self.clean.most, samples.labels, is_misled or self.is_black_box),
            "attack": ", ".join(attacks) or "square",
            "attacks": attacks,
            **runner.describe_inputs(),
            **{key: value for key, value in about.items() if not key.startswith("eps")},
        }
