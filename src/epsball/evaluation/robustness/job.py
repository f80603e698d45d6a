"""Robust accuracy over one or more budgets."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from epsball.attacks.attack import Attack
from epsball.core.hashing import digest
from epsball.core.stats import share, wilson
from epsball.core.threats import Threat
from epsball.data.dataset import Dataset
from epsball.evaluation.gallery import Illustrator
from epsball.evaluation.robustness.doubts import doubts, warn_of_no_answer
from epsball.evaluation.robustness.state import STANDING, EvaluationState, Stage
from epsball.evaluation.robustness.suites import SUITES
from epsball.evaluation.samples import Samples
from epsball.evaluation.settings import Settings, provenance
from epsball.models.model import Model
from epsball.results.outputs import Example
from epsball.results.shards import ShardStore
from epsball.runtime.messages import require, some_of, unknown, warn

_SHOWN_IMAGES, _SHOWN_PER_STAGE = 6, 2
_MOST_FLAT = 0.05
"""The share of the robust images that may have had no gradient, before the figure is only a weak bound."""

Keep = Callable[[Tensor, Tensor], None]
"""Receives positions, and the adversarial images found for them."""


class Robustness:
    """Construction checks everything and classifies the clean images. `run` does the long work."""

    def __init__(
        self,
        model: Model,
        data: Dataset,
        threats: Sequence[Threat],
        suite: str,
        settings: Settings,
        shards: ShardStore,
        illustrated: bool,
        attacks: Sequence[Attack] = (),
    ) -> None:
        if suite not in SUITES:
            raise unknown("suite", suite, SUITES)
        require(bool(threats), "Give at least one eps.")
        require(threats[0].norm != "l0", "evaluate works with linf and l2. For l0, attack with jsma.")
        self._threats, self._suite = sorted(set(threats), key=lambda threat: threat.eps), suite
        self.samples = Samples.of(data, model, settings.device, settings.batch_size).remembering()
        self._state = EvaluationState(self.samples, settings, shards, self._found)
        self.inputs = digest(self._state.hashes, self.samples.labels)
        """A hash of the pixels and labels."""
        self.samples.check_accuracy(model.name, self._state.standing, settings)
        self._illustrate = Illustrator(self.samples.classifier, self.samples.class_names) if illustrated else None
        self._attacks = attacks
        self._keep: Keep | None = None
        self.examples: list[Example] = []

    @property
    def behaviours(self) -> list[str]:
        return [self._state.cache.identity(self.samples.classifier).behaviour(with_gradient=True)]

    def run(self, keep: Keep | None = None) -> tuple[pd.DataFrame, dict[str, Any]]:
        """Budgets are tried in rising order on the survivors, so accuracy cannot rise with eps."""
        state, count, self._keep = self._state, len(self.samples), keep
        state.keeps_images = keep is not None
        right, curve = state.standing.clone(), []
        for threat in self._threats:
            if threat.eps > 0 and state.standing.any():
                SUITES[self._suite](state, threat)
                for attack in self._attacks:
                    state.begin(attack.name, threat)
                    state.attack(attack, state.quick(threat), state.survivors())
            curve.append({"eps": threat.eps, "eps_label": threat.label, **_rates(state.standing)})
        self._warn_of_flat_gradients()
        warn_of_no_answer(state.classifier.model.name, self.samples.names(state.unanswered.nonzero()[:, 0]))
        names = self.samples.class_names
        classes = [
            {"class": label, "name": names[label] if names else str(label), "images": int(mine.sum())}
            | {"clean_accuracy": float(right[mine].double().mean()), **_rates(state.standing[mine])}
            for label in state.labels.unique().tolist()
            for mine in [state.labels == label]
        ]
        strict = self._suite == "autoattack" and state.settings.precision == "auto"
        return self._rows(), {
            "images": count,
            "labelled": self.samples.labels is not None,
            "suite": self._suite,
            "clean_accuracy": share(int(right.sum()), count),
            "clean_interval": wilson(int(right.sum()), count),
            **_rates(state.standing),
            "no_answer": int(state.unanswered.sum()),
            "doubts": doubts(state),
            "curve": curve,
            "classes": classes,
            "stages": [asdict(stage) for stage in state.stages if stage.queries],
            **provenance(self._threats[-1], state.settings, state.exact if strict else state.quick(self._threats[-1])),
        }

    def _found(self, positions: Tensor, adversarial: Tensor, stage: Stage) -> None:
        if self._keep is not None:
            self._keep(positions, adversarial)
        if self._illustrate is None:
            return
        shown = sum(example.captions["attack"] == stage.name for example in self.examples)
        room = min(_SHOWN_IMAGES - len(self.examples), _SHOWN_PER_STAGE - shown, len(positions))
        for row in range(room):
            label, classifier = int(self._state.labels[positions[row]]), self.samples.classifier
            answers = (label, int(classifier.predict(adversarial[row : row + 1])))
            captions = {
                "image": self.samples.names(positions)[row],
                "attack": stage.name,
                "source": classifier.model.name,
            }
            clean = self.samples.images(positions[row : row + 1])[0]
            self.examples.append(self._illustrate(clean, adversarial[row], label, answers, **captions))

    def _warn_of_flat_gradients(self) -> None:
        state = self._state
        flat = (state.standing & ~state.had_gradient).nonzero()[:, 0]
        if len(flat) and any(stage.gradients for stage in state.stages):
            state.is_weak_bound |= len(flat) > _MOST_FLAT * int(state.standing.sum())
            warn(
                f"The gradient stayed zero for {len(flat)} images counted as robust, such as "
                f"{some_of(self.samples.names(flat), 2)}. Only attacks without gradients could test them."
            )

    def _rows(self) -> pd.DataFrame:
        state, everything = self._state, torch.arange(len(self.samples))
        stages = [None if index == STANDING else state.stages[index] for index in state.broken_by.tolist()]
        return pd.DataFrame(
            {
                "id": self.samples.ids(everything),
                "image": self.samples.names(everything),
                "label": state.labels,
                "clean_prediction": state.clean_predictions,
                "robust": state.standing,
                "broken_by": [stage and stage.name for stage in stages],
                "broken_at": pd.Series([stage and stage.eps for stage in stages], dtype=float),
                "distance": state.distances,
                "queries": state.queries,
            }
        )


def _rates(robust: Tensor) -> dict[str, Any]:
    hits = int(robust.sum())
    return {"robust": hits, "robust_accuracy": share(hits, len(robust)), "interval": wilson(hits, len(robust))}
