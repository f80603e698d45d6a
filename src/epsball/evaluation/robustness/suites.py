"""The suites of attacks that `evaluate` runs. Each chooses its stages by what the model offers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from epsball.attacks.catalogue import parse_attack
from epsball.core.threats import Norm, Threat
from epsball.evaluation.doubts import warn_of_black_box
from epsball.evaluation.predictions import RIVALS
from epsball.evaluation.queries import black_box_attack
from epsball.evaluation.robustness.probe import probe_without_gradients, warn_if_black_box_won
from epsball.evaluation.robustness.sparse import sparse_stages
from epsball.evaluation.robustness.stages import FAST, THOROUGH, Effort, gradient_stages
from epsball.evaluation.robustness.state import EvaluationState
from epsball.models.fast.gradients import in_words
from epsball.models.fast.model import FastModel
from epsball.runtime.messages import note, require, warn

_TITLES = {"square": "Square", "cgba": "CGBA", "rays": "RayS"}


@dataclass(frozen=True)
class Suite:
    with_gradients: Callable[[EvaluationState, FastModel, Threat], None]
    precision: str | None = None
    """What it runs in, unless the user asks for another."""

    def fast_model(self, state: EvaluationState, threat: Threat) -> FastModel:
        if state.classifier.meter is not None:
            return state.runner.fast_model(state.classifier, "fp32", False)
        return state.fast_model(threat, self.precision if state.runner.settings.precision == "auto" else None)

    def run(self, state: EvaluationState, threat: Threat) -> None:
        model = self.fast_model(state, threat)
        has_gradients = model.capabilities.offers("gradients")
        if has_gradients and (not model.is_guess or state.classifier.output.has_scores):
            self.with_gradients(state, model, threat)
        if not has_gradients or model.is_guess:
            _black_box(state, threat)


def _adaptive(state: EvaluationState, model: FastModel, threat: Threat, effort: Effort) -> None:
    closest = gradient_stages(state, model, threat, effort)
    if (other := _second_opinion(model)) is not None:
        stage = state.begin(f"APGD-CE on the {'own' if model.repair else 'repaired'} gradients", threat)
        state.attack(parse_attack("apgd(steps=20)"), other)
        if stage.found or effort is THOROUGH:
            gradient_stages(state, other, threat, effort)
    probe_without_gradients(state, threat, closest.gaps[:, 0], closest.shares[:, 0], effort)


def _sparse(state: EvaluationState, model: FastModel, threat: Threat, effort: Effort) -> None:
    excess = sparse_stages(state, model, threat, effort)
    if (other := _second_opinion(model)) is not None:
        excess = excess.minimum(sparse_stages(state, other, threat, effort))
    probe_without_gradients(state, threat, torch.zeros_like(excess), excess, effort)


def _second_opinion(model: FastModel) -> FastModel | None:
    """The model with its other gradients, if it has two kinds. The report then says that they were used."""
    if (other := model.second_opinion) is not None:
        which = f"repaired gradients, for which {in_words(other.repair)}" if other.repair else "own gradients"
        note(f"{model.name} was also attacked with its {which}.")
    return other


def _autoattack(state: EvaluationState, model: FastModel, threat: Threat) -> None:
    """The standard suite of Croce and Hein (2020)."""
    if (rivals := state.clean.rivals.shape[1]) < RIVALS:
        note(f"With {rivals + 1} classes, the targeted attacks try {rivals} targets in place of {RIVALS}.")
    if model.dtype != state.classifier.dtype:
        note(f"The gradients are in {str(model.dtype).removeprefix('torch.')}, where the standard suite has fp32.")
    if model.capabilities.random:
        note("For a random model AutoAttack is its 'rand' version: APGD-CE and APGD-DLR on averaged gradients.")
        _in_turn(state, model, threat, "APGD-CE", "APGD-DLR")
        return
    _in_turn(state, model, threat, "APGD-CE", "APGD-T", "FAB-T")
    warn_if_black_box_won(state, _in_turn(state, state.fast_model(threat, "fp32"), threat, "Square"))


def _black_box(state: EvaluationState, threat: Threat) -> None:
    classifier = state.classifier
    state.is_weak_bound = True
    warn_of_black_box(classifier, "its true robust accuracy may be much lower")
    attack = black_box_attack(classifier, threat)
    state.attack_as_black_box(_TITLES[attack.name], attack, threat)
    if classifier.meter is None and classifier.output.has_scores and threat.takes_small_steps:
        for name in ("Square", "NES") if attack.name != "square" else ("NES",):
            state.attack_as_black_box(name, parse_attack(name), threat)


def _in_turn(state: EvaluationState, model: FastModel, threat: Threat, *names: str) -> int:
    """Runs each attack on the survivors of the last, and returns how many images they broke."""
    before = int(state.robust.sum())
    for name in names:
        attack = parse_attack("fab" if name == "FAB-T" else name)
        if obstacle := attack.obstacle(model, threat):
            warn(f"{name} was left out of the suite. {obstacle}")
            continue
        state.begin(name, threat)
        state.attack(attack, model)
    return before - int(state.robust.sum())


SUITES = {
    "fast": Suite(partial(_adaptive, effort=FAST)),
    "thorough": Suite(partial(_adaptive, effort=THOROUGH)),
    "autoattack": Suite(_autoattack, "fp32"),
}
_SPARSE_SUITES = {
    "fast": Suite(partial(_sparse, effort=FAST), "fp32"),
    "thorough": Suite(partial(_sparse, effort=THOROUGH), "fp32"),
}


def suite_for(name: str, threat: Threat) -> Suite:
    if threat.takes_small_steps:
        return SUITES[name]
    require(isinstance(threat, Norm), f"evaluate has no suite for {threat.norm}. Use attack, with a search that fits.")
    require(name in _SPARSE_SUITES, f"The {name} suite is for linf and l2. Under {threat.norm}, use fast or thorough.")
    return _SPARSE_SUITES[name]
