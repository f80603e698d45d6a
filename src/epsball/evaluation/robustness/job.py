"""Robust accuracy over one or more budgets."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from epsball.attacks.attack import Attack
from epsball.attacks.searches.function import Function
from epsball.core.losses import Goal
from epsball.core.threats import Threat
from epsball.data.dataset import Dataset
from epsball.evaluation.fitting import Fitter
from epsball.evaluation.gallery import Illustrator
from epsball.evaluation.predictions import Predictions
from epsball.evaluation.queries import book_the_rest
from epsball.evaluation.robustness.state import EvaluationState, Stage
from epsball.evaluation.robustness.suites import suite_for
from epsball.evaluation.robustness.summary import per_image_rows, robust_rates, summarise
from epsball.evaluation.runner import Runner
from epsball.evaluation.samples import Samples
from epsball.evaluation.settings import Settings, provenance
from epsball.models.model import Model
from epsball.results.outputs import Example
from epsball.results.shards import ShardStore
from epsball.runtime.messages import option, require

_SHOWN_IMAGES = 6
_SHOWN_PER_STAGE = 2

Keep = Callable[[Tensor, Tensor], None]
"""Receives positions, and the adversarial images found for them."""


@dataclass
class Robustness:
    """An evaluation whose inputs have been checked and whose clean images are classified. `run` does the long work."""

    runner: Runner
    clean: Predictions
    threats: list[Threat]
    """In rising order."""
    suite: str
    attacks: Sequence[Attack]
    """The user's, which join the suite's."""
    illustrated: bool
    examples: list[Example] = field(default_factory=list)

    @classmethod
    def prepare(
        cls,
        model: Model,
        data: Dataset,
        threats: Sequence[Threat],
        suite: str,
        settings: Settings,
        shards: ShardStore,
        illustrated: bool,
        attacks: Sequence[Attack] = (),
    ) -> "Robustness":
        require(bool(threats), "Give at least one eps.")
        rising = sorted(set(threats), key=lambda threat: threat.eps)
        suite_for(suite, rising[0])
        runner = Runner.inspecting(model, data, settings, shards)
        samples = runner.samples
        clean = runner.checked_clean()
        alone = f"Under {option('queries')}, the suite uses them all. Run your own attack with `attack`."
        require(not attacks or samples.classifier.meter is None, alone)
        for attack in attacks:  # a mistake should not wait for the suite
            attacker = runner.attacker(samples.classifier, attack, rising[-1], white_box=True)
            if isinstance(attack.search, Function) and len(samples):
                first = torch.arange(min(len(samples), 2))
                goal = Goal(samples.labels_or(clean.most)[first]).to(samples.classifier.device)
                attacker(samples.images(first), goal, first)
        return cls(runner, clean, rising, suite, attacks, illustrated)

    @property
    def samples(self) -> Samples:
        return self.runner.samples

    @property
    def labels(self) -> Tensor:
        return self.samples.labels_or(self.clean.most)

    def run(self, keep: Keep | None = None) -> tuple[pd.DataFrame, dict[str, Any]]:
        """Budgets are tried in rising order on the survivors, so accuracy cannot rise with eps."""
        state = EvaluationState(self.runner, self.clean, self.labels, partial(self._found, keep), keep is not None)
        suite = suite_for(self.suite, self.threats[0])
        state.runs = sum(threat.eps > 0 for threat in self.threats)
        curve = []
        for threat in self.threats:
            if threat.eps > 0 and state.robust.any():
                suite.run(state, threat)
                self._run_users_attacks(state, threat)
            curve.append({"eps": threat.eps, "eps_label": threat.label, **robust_rates(state.robust)})
        largest = self.threats[-1]
        about = provenance(largest, self.runner.settings, suite.fast_model(state, largest))
        about |= self.runner.describe_inputs()
        rows = per_image_rows(state)
        book_the_rest(state.classifier, rows)
        if (listed := state.classifier.model.benchmark) is not None and listed.norm == largest.norm:
            about["benchmark"] = asdict(listed)
        return rows, summarise(state) | {"suite": self.suite, "curve": curve, **about}

    def _run_users_attacks(self, state: EvaluationState, threat: Threat) -> None:
        """Each gets all the images that the suite has left, so that the report can say what it adds alone."""
        left_by_suite = state.robust.clone()
        fit = Fitter(self.samples, state.labels, (), self.runner.cache, self.runner.hashes)
        for attack in self.attacks:
            attacker = fit(self.runner.attacker(state.classifier, attack, threat, white_box=True), None)
            state.begin(attacker.attack.name, threat, among=left_by_suite)
            state.attack(attacker.attack, attacker.fast_model)

    def _found(self, keep: Keep | None, positions: Tensor, adversarial: Tensor, stage: Stage) -> None:
        if keep is not None:
            keep(positions, adversarial)
        samples, classifier = self.samples, self.samples.classifier
        shown = sum(example.captions["attack"] == stage.name for example in self.examples)
        room = min(_SHOWN_IMAGES - len(self.examples), _SHOWN_PER_STAGE - shown) if self.illustrated else 0
        for position, image in zip(positions[:room, None], adversarial, strict=False):
            label = int(self.clean.most[position])
            answers = (label, int(classifier.predict(image[None])))
            captions = {"image": samples.names(position)[0], "attack": stage.name, "source": classifier.model.name}
            illustrate = Illustrator(classifier, samples.class_names)
            self.examples.append(illustrate(samples.images(position)[0], image, label, answers, **captions))
