"""The suites of attacks that `evaluate` runs."""

from collections.abc import Callable

from epsball.attacks.catalogue import parse_attack
from epsball.evaluation import probe
from epsball.evaluation.fast import gradient_stages
from epsball.evaluation.siege import Siege
from epsball.messages import note, warn
from epsball.threat import Threat

Suite = Callable[[Siege, Threat], None]


def fast(siege: Siege, threat: Threat) -> None:
    if not siege.quick(threat).differentiable:
        _without_gradients(siege, threat)
        return
    gaps = gradient_stages(siege, threat)
    probe.without_gradients(siege, threat, gaps)


def autoattack(siege: Siege, threat: Threat) -> None:
    """The standard suite of Croce and Hein (2020). It runs in fp32 unless another precision is asked for."""
    surrogate = siege.exact if siege.settings.precision == "auto" else siege.quick(threat)
    if not surrogate.differentiable:
        _without_gradients(siege, threat)
        return
    stages = {"APGD-CE": "apgd-ce", "APGD-T": "apgd-t", "FAB-T": "fab"}
    if siege.classifier.random:
        note("For a random model AutoAttack is its 'rand' version: APGD-CE and APGD-DLR on averaged gradients.")
        stages = {"APGD-CE": "apgd-ce", "APGD-DLR": "apgd-dlr"}
    for name, attack in stages.items():
        siege.begin(name, threat)
        siege.attack(parse_attack(attack), surrogate, siege.survivors())
    if not siege.classifier.random:
        stage = siege.begin("Square", threat)
        siege.attack(parse_attack("square"), siege.exact, siege.survivors())
        probe.warn_if_black_box_won(siege, stage.found)


def _without_gradients(siege: Siege, threat: Threat) -> None:
    siege.is_weak_bound = True
    warn(
        f"{siege.classifier.model.name} gives no gradients, so only attacks on its scores were run. They are weaker, "
        "so its true robust accuracy may be much lower. If you can, evaluate a differentiable version."
    )
    for name, attack in (("Square", "square"), ("NES", "nes")):
        siege.begin(name, threat)
        siege.attack(parse_attack(attack), siege.exact, siege.survivors())


SUITES: dict[str, Suite] = {"fast": fast, "autoattack": autoattack}
