"""What an attack takes from the data before it runs: heads, images to admix, and a universal perturbation."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from epsball.attacks.attacker import Attacker
from epsball.attacks.edits.exits import TokenRefinement
from epsball.attacks.edits.heads import Heads
from epsball.attacks.problem import Problem
from epsball.attacks.searches.universal import Universal
from epsball.attacks.views.photometric import Admix
from epsball.core.batch import evenly_spread
from epsball.core.hashing import digest
from epsball.core.losses import Goal
from epsball.core.rng import Rng
from epsball.evaluation.cache import ResultCache
from epsball.evaluation.samples import Samples
from epsball.evaluation.transfer.head_fitting import fit_heads
from epsball.models.fast.model import FastModel
from epsball.models.model import Model
from epsball.results.shards import ShardTable
from epsball.runtime.distributed import process_group
from epsball.runtime.messages import note, require, warn
from epsball.runtime.progress import bar

_SELF_FITTED_IMAGES = 256
_UNIVERSAL_BATCH = _ADMIXED_IMAGES = 32


@dataclass
class Fitter:
    samples: Samples
    labels: Tensor
    given_heads: Sequence[Heads]
    cache: ResultCache
    hashes: Sequence[str]
    """Of the images. With shards, what has been fitted to them once is not fitted again."""
    heads: dict[Model, Heads] = field(default_factory=dict)
    """The heads in use, which all of a source's attacks share."""

    def __call__(self, attacker: Attacker, aims: Tensor | None) -> Attacker:
        if not len(self.samples):
            return attacker
        attack = attacker.attack
        if isinstance(exits := attack.objective.exits, TokenRefinement):
            given, members = exits.heads or self.given_heads, attacker.fast_model.members
            heads = tuple(self._heads_for(one, given, attacker.seed).to(one.classifier.device) for one in members)
            attack = replace(attack, objective=replace(attack.objective, exits=replace(exits, heads=heads)))
        views = tuple(
            replace(view, others=self._others) if isinstance(view, Admix) and view.others is None else view
            for view in attack.objective.views
        )
        attack = replace(attack, objective=replace(attack.objective, views=views))
        if isinstance(search := attack.search, Universal) and search.perturbation is None:
            note("The universal perturbation is fitted on the images that it is scored on.")
            attack = replace(attack, search=self._universal(search, replace(attacker, attack=attack), aims))
        return replace(attacker, attack=attack)

    @cached_property
    def _others(self) -> tuple[Tensor, Tensor]:
        positions = evenly_spread(len(self.samples), _ADMIXED_IMAGES)
        return self.samples.images(positions), self.labels[positions].to(self.samples.classifier.device)

    def _heads_for(self, fast_model: FastModel, given: Sequence[Heads], seed: int) -> Heads:
        source = fast_model.classifier.model
        if given:
            fingerprint = self.cache.identity(fast_model.classifier).weights
            fitting = [heads for heads in given if heads.about["model_hash"] == fingerprint]
            require(bool(fitting), f"No given heads were fitted to the weights of {source.name}. Use fit-heads.")
            self.heads[source] = fitting[0]
        if source not in self.heads:
            warn(
                f"No heads were given for tr, so they were fitted to the output of {source.name} on the images under "
                "attack. For figures to publish, run fit-heads on other images and give --heads."
            )
            table = self.cache.table("heads", fast_model.classifier, fast_model.dtype, seed)

            def fit() -> Tensor:
                return fit_heads(fast_model, self.samples, seed, to_labels=False, most=_SELF_FITTED_IMAGES).to_tensor()

            self.heads[source] = Heads.from_tensor(self._once(table, fit))
        return self.heads[source]

    def _universal(self, search: Universal, attacker: Attacker, aims: Tensor | None) -> Universal:
        def fit() -> Tensor:
            perturbation = search.fitted(self._batches(attacker, aims)).perturbation
            assert perturbation is not None
            return perturbation

        fitted = self._once(self.cache.table_for("universal", attacker), fit, self.labels, aims)
        return replace(search, perturbation=fitted.to(attacker.fast_model.classifier.device))

    def _once(self, table: ShardTable, fit: Callable[[], Tensor], *inputs: object) -> Tensor:
        """The leader fits, so that every process has the very same values."""
        key = digest(self.hashes, self.samples.data.rows, *inputs)
        return process_group().on_main(lambda: table.once(key, fit))

    def _batches(self, attacker: Attacker, aims: Tensor | None) -> Iterator[Problem]:
        samples, classifier, steps = (
            self.samples.remembering(),
            attacker.fast_model.classifier,
            attacker.attack.search.steps,
        )
        rng = Rng.seeded(attacker.seed, samples.ids(torch.arange(len(samples))))
        with bar("Fitting a universal perturbation", steps, shared=False) as advance:
            for step in range(steps):
                positions = rng.at("batch", step).uniform().argsort()[:_UNIVERSAL_BATCH]
                clean = classifier.place(samples.images(positions))
                goal = Goal(self.labels[positions], None if aims is None else aims[positions]).to(clean.device)
                yield attacker.problem(clean, goal, samples.ids(positions))
                advance(1)
