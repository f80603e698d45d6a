"""The suites of attacks that `evaluate` runs."""

from collections.abc import Callable

from epsball.attacks.catalogue import parse_attack
from epsball.core.threats import Threat
from epsball.evaluation.robustness import probe
from epsball.evaluation.robustness.fast import gradient_stages
from epsball.evaluation.robustness.state import EvaluationState
from epsball.runtime.messages import note, warn

Suite = Callable[[EvaluationState, Threat], None]


def fast(state: EvaluationState, threat: Threat) -> None:
    if not state.quick(threat).capabilities.offers("gradients"):
        _without_gradients(state, threat)
        return
    gaps = gradient_stages(state, threat)
    probe.without_gradients(state, threat, gaps)


def autoattack(state: EvaluationState, threat: Threat) -> None:
    """The standard suite of Croce and Hein (2020). It runs in fp32 unless another precision is asked for."""
    fast_model = state.exact if state.settings.precision == "auto" else state.quick(threat)
    if not fast_model.capabilities.offers("gradients"):
        _without_gradients(state, threat)
        return
    stages = {"APGD-CE": "apgd-ce", "APGD-T": "apgd-t", "FAB-T": "fab"}
    if state.classifier.capabilities.random:
        note("For a random model AutoAttack is its 'rand' version: APGD-CE and APGD-DLR on averaged gradients.")
        stages = {"APGD-CE": "apgd-ce", "APGD-DLR": "apgd-dlr"}
    for name, attack in stages.items():
        state.begin(name, threat)
        state.attack(parse_attack(attack), fast_model, state.survivors())
    if not state.classifier.capabilities.random:
        stage = state.begin("Square", threat)
        state.attack(parse_attack("square"), state.exact, state.survivors())
        probe.warn_if_black_box_won(state, stage.found)


def _without_gradients(state: EvaluationState, threat: Threat) -> None:
    state.is_weak_bound = True
    warn(
        f"{state.classifier.model.name} gives no gradients, so only attacks on its scores were run. They are weaker, "
        "so its true robust accuracy may be much lower. If you can, evaluate a differentiable version."
    )
    for name, attack in (("Square", "square"), ("NES", "nes")):
        state.begin(name, threat)
        state.attack(parse_attack(attack), state.exact, state.survivors())


SUITES: dict[str, Suite] = {"fast": fast, "autoattack": autoattack}
