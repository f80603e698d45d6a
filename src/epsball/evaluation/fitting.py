"""What an attack takes from the data before it runs: heads, images to admix, and a universal perturbation."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from epsball.attacks.attacker import Attacker
from epsball.attacks.edits.heads import Heads
from epsball.attacks.problem import Problem
from epsball.core.batch import evenly_spread, select
from epsball.core.hashing import digest
from epsball.core.losses import Goal
from epsball.core.rng import Rng
from epsball.evaluation.cache import ResultCache
from epsball.evaluation.head_fitting import fit_heads
from epsball.evaluation.samples import Samples
from epsball.models.fast.model import FastModel
from epsball.models.model import Model
from epsball.results.shards import ShardTable
from epsball.runtime.distributed import process_group
from epsball.runtime.messages import option, require, warn
from epsball.runtime.progress import bar

_SELF_FITTED_IMAGES = 256
_TRAINING_BATCH = _EXAMPLES = 32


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
        """The objective is fitted first, since a search may need it to fit itself."""
        if not len(self.samples):
            return attacker
        objective = attacker.attack.objective.fitted(_JobData(self, attacker, aims))
        attacker = replace(attacker, attack=replace(attacker.attack, objective=objective))
        search = attacker.attack.search.fitted(_JobData(self, attacker, aims))
        return replace(attacker, attack=replace(attacker.attack, search=search))

    def heads_for(self, fast_model: FastModel, given: Sequence[Heads], seed: int) -> Heads:
        source = fast_model.classifier.model
        if given:
            fingerprint = self.cache.identity(fast_model.classifier).weights
            fitting = [heads for heads in given if heads.about["model_hash"] == fingerprint]
            require(bool(fitting), f"No given heads were fitted to the weights of {source.name}. Use fit-heads.")
            self.heads[source] = fitting[0]
        if source not in self.heads:
            warn(
                f"No heads were given for tr, so they were fitted to the output of {source.name} on the images under "
                f"attack. For figures to publish, run fit-heads on other images and give {option('heads')}."
            )
            table = self.cache.table("heads", fast_model.classifier, fast_model.dtype, seed)
            fit = partial(fit_heads, fast_model, self.samples, seed, to_labels=False, most=_SELF_FITTED_IMAGES)
            self.heads[source] = Heads.from_tensor(self.once(table, lambda: fit().to_tensor()))
        return self.heads[source].to(fast_model.classifier.device)

    def once(self, table: ShardTable, fit: Callable[[], Tensor], *inputs: object) -> Tensor:
        """The main process fits, so that every process has the very same values."""
        key = digest(self.hashes, self.samples.data.rows, *inputs)
        return process_group().on_main(lambda: table.once(key, fit))


@dataclass(frozen=True)
class _JobData:
    """The `JobData` that the parts of one attack are given."""

    fitter: Fitter
    attacker: Attacker
    aims: Tensor | None

    def examples(self) -> tuple[Tensor, Tensor]:
        samples = self.fitter.samples
        positions = evenly_spread(len(samples), _EXAMPLES)
        return samples.images(positions), self.fitter.labels[positions].to(samples.classifier.device)

    def heads(self, own: Sequence[Heads]) -> tuple[Heads, ...]:
        given = own or self.fitter.given_heads
        return tuple(self.fitter.heads_for(one, given, self.attacker.seed) for one in self.attacker.fast_model.members)

    def trained(self, kind: str, train: Callable[[Iterator[Problem]], Tensor]) -> Tensor:
        table = self.fitter.cache.table_for(kind, self.attacker)
        result = self.fitter.once(table, lambda: train(self._batches(kind)), self.fitter.labels, self.aims)
        return result.to(self.attacker.fast_model.classifier.device)

    def _batches(self, kind: str) -> Iterator[Problem]:
        samples = self.fitter.samples.remembering()
        steps = self.attacker.attack.search.steps
        rng = Rng.seeded(self.attacker.seed, samples.ids(torch.arange(len(samples))))
        with bar(f"Fitting a {kind} perturbation", steps, shared=False) as advance:
            for step in range(steps):
                positions = rng.at("batch", step).uniform().argsort()[:_TRAINING_BATCH]
                clean = self.attacker.fast_model.classifier.place(samples.images(positions))
                goal = select(Goal(self.fitter.labels, self.aims), positions).to(clean.device)
                yield self.attacker.problem(clean, goal, samples.ids(positions))
                advance(1)
