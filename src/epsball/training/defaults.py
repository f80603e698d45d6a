"""The defaults that follow from the job at hand. docs/benchmarks.md has the measurements behind them."""

import math
from dataclasses import replace

from epsball.core.threats import parse_threat
from epsball.training.plan import EPOCHS, Choices, Facts, Plan, epochs_of, follows_the_paper, make_plan, parse_phases
from epsball.training.recipes import AUTO

_MANY_IMAGES = 10_000
_ENOUGH_UPDATES = 300
_MOST_EPOCHS = 30
_GENTLE_RATE = 0.005
_STEP_SHARE = 0.0055
"""Of the length of a row of weights, which Muon moves by its rate. Those lengths differ tenfold between models."""


def suited_plan(choices: Choices, facts: Facts) -> Plan:
    """The paper's regimes keep the paper's settings."""
    return make_plan(_filled(choices, facts), facts)


def _filled(choices: Choices, facts: Facts) -> Choices:
    few = facts.real < _MANY_IMAGES
    if choices.recipe.strip().lower() == AUTO:
        # One step is enough only for a network that learns everything under attack, from many images.
        one_step = facts.fresh and not few and choices.steps in (None, 1)
        choices = replace(choices, recipe="n-fgsm+gce" if one_step else f"pgd(steps={choices.steps or 2})")
    if follows_the_paper(parse_phases(choices)):
        return choices

    batch_size = choices.batch_size or min(max(2 ** round(math.log2(facts.real / 32)), 16), 128)
    per_epoch = max(facts.real // batch_size, 1)
    epochs = choices.epochs or min(max(round(_ENOUGH_UPDATES / per_epoch), EPOCHS), _MOST_EPOCHS)
    choices = replace(choices, batch_size=batch_size, epochs=epochs, balance=choices.balance or "classes")
    if choices.augment == "auto" and few and facts.convolves and not facts.fresh and not facts.grey:
        choices = replace(choices, augment="crop")
    if choices.learning_rate is None and not facts.fresh and choices.optimiser in (None, "muon"):
        phases = parse_phases(choices)
        threat = parse_threat(phases[-1].eps, choices.norm)
        per_value = threat.eps / (math.sqrt(facts.values) if threat.norm == "l2" else 1) if phases[-1].search else 0
        rate = _rate_for_trained_weights(facts, per_epoch * max(map(epochs_of, phases)), per_value)
        choices = replace(choices, learning_rate=rate)
    return choices


def _rate_for_trained_weights(facts: Facts, updates: int, eps: float) -> float:
    """Muon's. Robust features differ from ordinary ones, so the weights must move far.

    They move less where there is less need, or too little time or data to learn again what is lost.
    """
    full = _STEP_SHARE * facts.row_length
    by_time = min(updates / 200, 1)
    by_need = min(eps / (4 / 255), 1)
    by_data = min(facts.real / facts.classes / 100, 1)
    return float(f"{max(full * by_time * by_need * by_data, min(full, _GENTLE_RATE)):.2g}")
