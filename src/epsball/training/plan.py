"""A training job's options, with every default settled."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any

from epsball.attacks.attack import describe
from epsball.core.threats import THREATS, Amount, Threat, parse_amount, parse_threat
from epsball.runtime.messages import require
from epsball.training.adapting import Adapted
from epsball.training.recipes import Phase, parse_recipe

EPOCHS = 10
_EPS = 8 / 255
_LEARNING_RATES = {"muon": (0.05, 0.005), "adamw": (2e-3, 1e-4), "sgd": (0.1, 0.01)}
"""From scratch, and for weights that are already trained."""
_WEIGHT_DECAYS = {"muon": 0.05, "adamw": 0.05, "sgd": 5e-4}


@dataclass(frozen=True)
class Plan:
    phases: tuple[Phase, ...]
    """Each has its `epochs` and `eps`."""
    preparation: int
    """How many of the phases only fit a new head, so that "before" is measured after them."""
    norm: str | Threat
    """A name, or the user's own threat, so that its file does not run again for each batch."""
    batch_size: int
    optimiser: str
    learning_rate: float
    weight_decay: float
    averaging: float
    label_smoothing: float
    augment: str
    generated_share: float
    ramps_eps: bool
    seed: int
    balance: bool = False
    max_clean_drop: float | None = None

    def described(self) -> dict[str, Any]:
        """Settings with a default are left out while they have it, so a plan of format 1 reads as it was stored."""
        unset = [field.name for field in fields(self) if getattr(self, field.name) is field.default]
        return {name: value for name, value in describe(self).items() if name not in unset}

    def deciding_figure(self, phase_index: int) -> str:
        """The held-out figure that chooses a phase's epoch. Plain accuracy would reward giving up a rare class."""
        if self.phases[phase_index].search is None:
            return "clean_accuracy"
        return "balanced_accuracy" if self.balance else "pgd_accuracy"

    def threat(self, phase: Phase) -> Threat:
        eps = phase.eps or 0
        return parse_threat(eps, self.norm) if isinstance(self.norm, str) else replace(self.norm, eps=eps)

    @property
    def judged_phase(self) -> Phase:
        """The phase whose attack and budget the result is measured by: the last that has an attack."""
        return next((phase for phase in reversed(self.phases) if phase.search is not None), self.phases[-1])


def epochs_of(phase: Phase) -> int:
    return phase.epochs or EPOCHS


def parse_phases(
    recipe: str, *, eps: Amount | None, norm: str | type[Threat], epochs: int | None, steps: int | None
) -> list[Phase]:
    """The recipe's phases. The options fill in what a phase does not say for itself."""
    require(parse_threat(1, norm).takes_small_steps, "Training works with linf and l2.")
    budget = None if eps is None else parse_amount(eps, "eps")
    phases = []
    for phase in parse_recipe(recipe):
        search = phase.search
        if search is not None and steps is not None and search.steps > 1 and "steps=" not in phase.name:
            search = replace(search, steps=steps)
        threat = parse_threat(budget if phase.eps is None else phase.eps, norm, linf_default=phase.paper_eps or _EPS)
        phases.append(replace(phase, search=search, eps=threat.eps, epochs=phase.epochs or epochs or EPOCHS))
    return phases


def make_plan(
    phases: list[Phase],
    adapted: Adapted,
    *,
    grey: bool,
    real: int,
    generated: int,
    norm: str | type[Threat],
    batch_size: int,
    optimiser: str | None,
    learning_rate: float | None,
    weight_decay: float | None,
    averaging: float | None,
    label_smoothing: float,
    augment: str,
    generated_share: float | None,
    seed: int,
    max_clean_drop: float | None,
) -> Plan:
    """Settles the options that were left open, from the model and from the numbers of `real` and `generated` images."""
    first = phases[0]
    as_paper = all(phase.paper_eps is not None for phase in phases)
    # The paper fine-tunes each model for 5 epochs before it hardens it for 10. A drop needs a height too.
    prepares = (
        (as_paper or max_clean_drop is not None) and (adapted.new_head or adapted.fresh) and first.search is not None
    )
    if prepares:
        phases = [replace(parse_recipe("clean")[0], epochs=math.ceil(epochs_of(first) / 2), eps=first.eps), *phases]
    optimiser = optimiser or ("adamw" if as_paper else "muon")
    if averaging is None:
        averaging = 0 if as_paper else 0.995
    if augment == "auto":  # digits and letters change their meaning in a mirror, and shifts pay only in long runs
        by_length = "flip" if sum(map(epochs_of, phases)) <= 20 else "crop"
        augment = "none" if as_paper or grey else by_length
    if generated_share is None:
        generated_share = 0.0 if as_paper else min(0.7, generated / (generated + real))
    threat = parse_threat(first.eps, norm)
    return Plan(
        phases=tuple(phases),
        preparation=int(prepares),
        norm=norm if isinstance(norm, str) and type(threat) in THREATS.values() else threat,
        batch_size=min(batch_size, real),
        optimiser=optimiser,
        learning_rate=learning_rate or _LEARNING_RATES[optimiser][not adapted.fresh],
        weight_decay=_WEIGHT_DECAYS[optimiser] if weight_decay is None else weight_decay,
        averaging=averaging,
        label_smoothing=label_smoothing,
        augment=augment,
        generated_share=generated_share,
        ramps_eps=not as_paper,
        seed=seed,
        max_clean_drop=max_clean_drop,
    )
