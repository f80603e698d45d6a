"""A training job's options, with every default settled."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any

from epsball.attacks.attack import describe
from epsball.core.threats import THREATS, Amount, Threat, parse_amount, parse_threat
from epsball.runtime.messages import require
from epsball.training.recipes import Phase, parse_recipe

EPOCHS = 10
_BATCH_SIZE = 128
_EPS = 8 / 255
_LEARNING_RATES = {"muon": (0.05, 0.005), "adamw": (2e-3, 1e-4), "sgd": (0.1, 0.01)}
"""From scratch, and for weights that are already trained."""
_WEIGHT_DECAYS = {"muon": 0.05, "adamw": 0.05, "sgd": 5e-4}


@dataclass(frozen=True)
class Choices:
    """The options of `train`. None and "auto" leave one open."""

    recipe: str
    eps: Amount | None
    norm: str | type[Threat]
    epochs: int | None
    steps: int | None
    batch_size: int | None
    optimiser: str | None
    learning_rate: float | None
    weight_decay: float | None
    averaging: float | None
    label_smoothing: float
    augment: str
    balance: str | None
    generated_share: float | None
    max_clean_drop: float | None
    seed: int


@dataclass(frozen=True)
class Facts:
    """What the defaults depend on."""

    fresh: bool
    new_head: bool
    convolves: bool
    """A patch embedding counts. A model with no convolution knows its features only by their place."""
    row_length: float
    """Of the weights in a typical layer."""
    classes: int
    real: int
    generated: int
    """Both are numbers of images to train on."""
    values: int
    """In one image."""
    grey: bool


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
        unset = [field.name for field in fields(self) if getattr(self, field.name) == field.default]
        return {name: value for name, value in describe(self).items() if name not in unset}

    def threat(self, phase: Phase) -> Threat:
        eps = phase.eps or 0
        return parse_threat(eps, self.norm) if isinstance(self.norm, str) else replace(self.norm, eps=eps)

    @property
    def judged_phase(self) -> Phase:
        """The phase whose attack and budget the result is measured by: the last that has an attack."""
        return next((phase for phase in reversed(self.phases) if phase.search is not None), self.phases[-1])


def epochs_of(phase: Phase) -> int:
    return phase.epochs or EPOCHS


def parse_phases(choices: Choices) -> list[Phase]:
    """The recipe's phases. The options fill in what a phase does not say for itself."""
    norm, steps = choices.norm, choices.steps
    require(parse_threat(1, norm).takes_small_steps, "Training works with linf and l2.")
    budget = None if choices.eps is None else parse_amount(choices.eps, "eps")
    phases = []
    for phase in parse_recipe(choices.recipe):
        search = phase.search
        if search is not None and steps is not None and search.steps > 1 and "steps=" not in phase.name:
            search = replace(search, steps=steps)
        threat = parse_threat(budget if phase.eps is None else phase.eps, norm, linf_default=phase.paper_eps or _EPS)
        phases.append(replace(phase, search=search, eps=threat.eps, epochs=phase.epochs or choices.epochs or EPOCHS))
    return phases


def follows_the_paper(phases: list[Phase]) -> bool:
    return all(phase.paper_eps is not None for phase in phases)


def make_plan(choices: Choices, facts: Facts) -> Plan:
    """Settles what is still open, with defaults that do not depend on how many images there are."""
    phases = parse_phases(choices)
    first = phases[0]
    as_paper = follows_the_paper(phases)
    # The paper fine-tunes each model for 5 epochs before it hardens it for 10. A drop needs a height too.
    needs_a_start = as_paper or choices.max_clean_drop is not None
    prepares = needs_a_start and (facts.new_head or facts.fresh) and first.search is not None
    if prepares:
        phases = [replace(parse_recipe("clean")[0], epochs=math.ceil(epochs_of(first) / 2), eps=first.eps), *phases]
    optimiser = choices.optimiser or ("adamw" if as_paper else "muon")
    augment, averaging, generated_share = choices.augment, choices.averaging, choices.generated_share
    if averaging is None:
        averaging = 0 if as_paper else 0.995
    if augment == "auto":  # digits and letters change their meaning in a mirror, and shifts pay only in long runs
        by_length = "flip" if sum(map(epochs_of, phases)) <= 20 else "crop"
        augment = "none" if as_paper or facts.grey else by_length
    if generated_share is None:
        generated_share = 0.0 if as_paper else min(0.7, facts.generated / (facts.generated + facts.real))
    threat = parse_threat(first.eps, choices.norm)
    return Plan(
        phases=tuple(phases),
        preparation=int(prepares),
        norm=choices.norm if isinstance(choices.norm, str) and type(threat) in THREATS.values() else threat,
        batch_size=min(choices.batch_size or _BATCH_SIZE, facts.real),
        optimiser=optimiser,
        learning_rate=choices.learning_rate or _LEARNING_RATES[optimiser][not facts.fresh],
        weight_decay=_WEIGHT_DECAYS[optimiser] if choices.weight_decay is None else choices.weight_decay,
        averaging=averaging,
        label_smoothing=choices.label_smoothing,
        augment=augment,
        generated_share=generated_share,
        ramps_eps=not as_paper,
        seed=choices.seed,
        balance=choices.balance == "classes",
        max_clean_drop=choices.max_clean_drop,
    )
