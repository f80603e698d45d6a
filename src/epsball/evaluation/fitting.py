"""The parts of an attack that are learnt from data before it runs: heads for `tr`, and a universal perturbation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from epsball.attacks.attacker import Attacker
from epsball.attacks.exits import TokenRefinement
from epsball.attacks.heads import Heads
from epsball.attacks.problem import Problem
from epsball.attacks.universal import Universal
from epsball.evaluation.head_fitting import fit_heads
from epsball.evaluation.samples import Samples
from epsball.losses import Goal
from epsball.messages import note, require, warn
from epsball.models.model import Model
from epsball.progress import bar
from epsball.rng import Rng

_SELF_FITTED_IMAGES = 256
_UNIVERSAL_BATCH = 32


@dataclass
class Fitter:
    samples: Samples
    labels: Tensor
    given_heads: Sequence[Heads]
    heads: dict[Model, Heads] = field(default_factory=dict)
    """The heads in use, which all of a source's attacks share."""

    def __call__(self, attacker: Attacker, aims: Tensor | None) -> Attacker:
        if not len(self.samples):
            return attacker
        attack = attacker.attack
        if isinstance(exits := attack.objective.exits, TokenRefinement):
            heads = (exits.heads or self._heads_for(attacker)).to(attacker.surrogate.classifier.device)
            attack = replace(attack, objective=replace(attack.objective, exits=replace(exits, heads=heads)))
        if isinstance(search := attack.search, Universal) and search.perturbation is None:
            note("The universal perturbation is fitted on the images that it is scored on.")
            attack = replace(attack, search=search.fitted(self._batches(replace(attacker, attack=attack), aims)))
        return replace(attacker, attack=attack)

    def _heads_for(self, attacker: Attacker) -> Heads:
        source = attacker.surrogate.classifier.model
        if source not in self.heads and self.given_heads:
            fingerprint = source.fingerprint()
            fitting = [heads for heads in self.given_heads if heads.about["model_hash"] == fingerprint]
            require(bool(fitting), f"No given heads were fitted to the weights of {source.name}. Use fit-heads.")
            self.heads[source] = fitting[0]
        if source not in self.heads:
            warn(
                f"No heads were given for tr, so they were fitted to the output of {source.name} on the images under "
                "attack. For figures to publish, run fit-heads on other images and give --heads."
            )
            self.heads[source] = fit_heads(
                attacker.surrogate, self.samples, attacker.seed, to_labels=False, most=_SELF_FITTED_IMAGES
            )
        return self.heads[source]

    def _batches(self, attacker: Attacker, aims: Tensor | None) -> Iterator[Problem]:
        samples, classifier, steps = (
            self.samples.remembering(),
            attacker.surrogate.classifier,
            attacker.attack.search.steps,
        )
        rng = Rng.seeded(attacker.seed, samples.ids(torch.arange(len(samples))))
        with bar("Fitting a universal perturbation", steps) as advance:
            for step in range(steps):
                positions = rng.at("batch", step).uniform().argsort()[:_UNIVERSAL_BATCH]
                clean = classifier.place(samples.images(positions))
                goal = Goal(self.labels[positions], None if aims is None else aims[positions]).to(clean.device)
                yield attacker.problem(clean, goal, samples.ids(positions))
                advance(1)
