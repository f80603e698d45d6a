"""A training job's options, with every default settled."""

import math
from dataclasses import dataclass, replace

from epsball.core.threats import Threat, parse_threat
from epsball.runtime.messages import require, unknown
from epsball.training.recipes import Phase, parse_recipe

_EPOCHS, _EPS = 10, 8 / 255
_LEARNING_RATES = {"muon": (0.05, 0.005), "adamw": (2e-3, 1e-4), "sgd": (0.1, 0.01)}
"""From scratch, and for weights that are already trained."""
_WEIGHT_DECAYS = {"muon": 0.05, "adamw": 0.05, "sgd": 5e-4}


@dataclass(frozen=True)
class Options:
    """What the user asked for. None leaves the choice to `Plan.of`."""

    recipe: str
    eps: float | None
    norm: str
    epochs: int | None
    steps: int | None
    batch_size: int
    optimiser: str | None
    learning_rate: float | None
    weight_decay: float | None
    averaging: float | None
    label_smoothing: float
    augment: str
    generated_share: float | None
    seed: int

    def __post_init__(self) -> None:
        require(self.norm.lower() != "l0", "Training works with linf and l2.")
        require(self.batch_size >= 2, f"Training needs batches of at least 2 images, not {self.batch_size}.")
        require(self.learning_rate is None or self.learning_rate > 0, "The learning rate must be above 0.")
        require(self.weight_decay is None or self.weight_decay >= 0, "Weight decay must be at least 0.")
        for name in ("averaging", "label_smoothing", "generated_share"):
            require(0 <= (getattr(self, name) or 0) < 1, f"--{name.replace('_', '-')} lies in [0, 1).")
        if self.optimiser not in (None, *_LEARNING_RATES):
            raise unknown("optimiser", self.optimiser, _LEARNING_RATES)
        if self.augment not in (kinds := ("auto", "none", "flip", "crop")):
            raise unknown("augmentation", self.augment, kinds)


@dataclass(frozen=True)
class Plan:
    phases: tuple[Phase, ...]
    """Each has its `epochs` and `eps`."""
    preparation: int
    """How many of the phases only fit a new head, so that "before" is measured after them."""
    norm: str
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

    @classmethod
    def of(cls, options: Options, *, fresh: bool, new_head: bool, grey: bool, real: int, generated: int) -> "Plan":
        phases = [_settled(phase, options) for phase in parse_recipe(options.recipe)]
        paper = all(phase.paper_eps is not None for phase in phases)
        # The paper fine-tunes each model for 5 epochs before it hardens it for 10.
        prepare = paper and (new_head or fresh) and phases[0].search is not None
        if prepare:
            phases.insert(
                0, replace(parse_recipe("clean")[0], epochs=math.ceil(epochs_of(phases[0]) / 2), eps=phases[0].eps)
            )
        optimiser = options.optimiser or ("adamw" if paper else "muon")
        # Digits and letters change their meaning in a mirror, and shifts pay only in long runs.
        augment = "none" if paper or grey else "flip" if sum(map(epochs_of, phases)) <= 20 else "crop"
        return cls(
            tuple(phases),
            int(prepare),
            options.norm,
            min(options.batch_size, real),
            optimiser,
            options.learning_rate or _LEARNING_RATES[optimiser][not fresh],
            _WEIGHT_DECAYS[optimiser] if options.weight_decay is None else options.weight_decay,
            (0 if paper else 0.995) if options.averaging is None else options.averaging,
            options.label_smoothing,
            augment if options.augment == "auto" else options.augment,
            min(0.7, generated / (generated + real)) * (not paper)
            if options.generated_share is None
            else options.generated_share,
            not paper,
            options.seed,
        )

    def threat(self, phase: Phase) -> Threat:
        return parse_threat(phase.eps or 0, self.norm)

    @property
    def judged_phase(self) -> Phase:
        """The phase whose attack and budget the result is measured by: the last that has an attack."""
        return next((phase for phase in reversed(self.phases) if phase.search is not None), self.phases[-1])


def epochs_of(phase: Phase) -> int:
    return phase.epochs or _EPOCHS


def _settled(phase: Phase, options: Options) -> Phase:
    search = phase.search
    if search is not None and options.steps is not None and search.steps > 1 and "steps=" not in phase.name:
        search = replace(search, steps=options.steps)
    eps = parse_threat(options.eps if phase.eps is None else phase.eps, options.norm, phase.paper_eps or _EPS).eps
    epochs = phase.epochs or (_EPOCHS if options.epochs is None else options.epochs)
    return replace(phase, search=search, eps=eps, epochs=epochs)
