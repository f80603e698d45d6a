"""What an attack takes from the data before it runs: heads, images to admix, and a universal perturbation."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from epsball.attacks.attacker import Attacker
from epsball.attacks.exits import TokenRefinement
from epsball.attacks.heads import Heads
from epsball.attacks.problem import Problem
from epsball.attacks.tones import Admix
from epsball.attacks.universal import Universal
from epsball.evaluation.cache import ResultCache
from epsball.evaluation.head_fitting import fit_heads
from epsball.evaluation.samples import Samples
from epsball.losses import Goal
from epsball.messages import note, require, warn
from epsball.models.model import Model
from epsball.models.surrogate import Surrogate
from epsball.progress import bar
from epsball.rng import Rng
from epsball.rows import evenly_spread
from epsball.shards import Table, digest
from epsball.team import team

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
            given, members = exits.heads or self.given_heads, attacker.surrogate.members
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

    def _heads_for(self, surrogate: Surrogate, given: Sequence[Heads], seed: int) -> Heads:
        source = surrogate.classifier.model
        if given:
            fingerprint = surrogate.classifier.fingerprint
            fitting = [heads for heads in given if heads.about["model_hash"] == fingerprint]
            require(bool(fitting), f"No given heads were fitted to the weights of {source.name}. Use fit-heads.")
            self.heads[source] = fitting[0]
        if source not in self.heads:
            warn(
                f"No heads were given for tr, so they were fitted to the output of {source.name} on the images under "
                "attack. For figures to publish, run fit-heads on other images and give --heads."
            )
            table = self.cache.table("heads", surrogate.classifier, surrogate.dtype, seed)

            def fit() -> Tensor:
                return fit_heads(surrogate, self.samples, seed, to_labels=False, most=_SELF_FITTED_IMAGES).to_tensor()

            self.heads[source] = Heads.from_tensor(self._once(table, fit))
        return self.heads[source]

    def _universal(self, search: Universal, attacker: Attacker, aims: Tensor | None) -> Universal:
        def fit() -> Tensor:
            perturbation = search.fitted(self._batches(attacker, aims)).perturbation
            assert perturbation is not None
            return perturbation

        fitted = self._once(self.cache.table_for("universal", attacker), fit, self.labels, aims)
        return replace(search, perturbation=fitted.to(attacker.surrogate.classifier.device))

    def _once(self, table: Table, fit: Callable[[], Tensor], *inputs: object) -> Tensor:
        """The leader fits, so that every process has the very same values."""
        key = digest(self.hashes, self.samples.data.rows, *inputs)
        return team().lead(lambda: table.once(key, fit))

    def _batches(self, attacker: Attacker, aims: Tensor | None) -> Iterator[Problem]:
        samples, classifier, steps = (
            self.samples.remembering(),
            attacker.surrogate.classifier,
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
