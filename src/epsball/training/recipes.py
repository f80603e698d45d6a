"""Recipes: phases separated by commas, each a method and `+` modifiers, as in "fgsm,bim" or "trades(steps=3)+awp"."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from epsball.attacks.searches.ascent import Ascent
from epsball.core.grammar import configured, options_of, terms
from epsball.runtime.messages import require, unknown
from epsball.training.losses import Generalised, Mart, Standard, Trades, TrainingLoss
from epsball.training.searches import KurakinBim, NoisyFgsm

AUTO = "auto"
"""A recipe that is chosen once the data is known. Until then it reads as format 1's default."""
_PHASE_OPTIONS = ("epochs", "eps", "clean")
_STRONGER_STEPS = (3, 10)


@dataclass(frozen=True)
class WeightPerturbation:
    """AWP (Wu et al., 2020): each gradient is taken at nearby weights that are worse.

    Here the weights take one step, along the gradient of the recipe's own loss.
    """

    gamma: float = 0.005
    """How far each layer moves, as a share of its norm."""


@dataclass(frozen=True)
class Phase:
    name: str = ""
    search: Ascent | None = None
    """The attack on each batch."""
    loss: TrainingLoss = field(default_factory=Standard)
    awp: WeightPerturbation | None = None
    epochs: int | None = None
    eps: float | None = None
    clean: float = 0.0
    """The chance that a batch, or with `per_epoch` an epoch, is left clean."""
    per_epoch: bool = False
    examples: str = "fresh"
    """Made for each batch ("fresh"), made "once" at the start, "transferred" from another model, or "generated"."""
    paper_eps: float | None = None
    """Set for the regimes of Whelan and Burre (2024): their budget, which applies unless one is given."""

    def __post_init__(self) -> None:
        require(self.epochs is None or self.epochs >= 1, f"A phase needs at least 1 epoch, not {self.epochs}.")
        require(0 <= self.clean <= 1, f"clean is a probability, not {self.clean}.")

    def stronger(self) -> "Phase | None":
        """The same with more steps of attack, for after a collapse. The paper's regimes stay as they are."""
        if self.search is None or self.paper_eps is not None or self.examples != "fresh":
            return None
        steps = next((steps for steps in _STRONGER_STEPS if steps >= 2 * self.search.steps), None)
        if steps is None:
            return None
        name = f"{self.name.partition(' ')[0]} with {steps} steps of PGD"
        return replace(self, name=name, search=Ascent(steps=steps, random_start=True))


_FGSM = Phase(search=Ascent(steps=1, share=1), paper_eps=0.1)
_BIM = Phase(search=Ascent(share=1 / 3), paper_eps=0.03)
_PGD = Phase(search=Ascent(random_start=True))
_FAST_FGSM = Phase(search=Ascent(steps=1, random_start=True, share=1.25))

# Every attack runs in eval mode. "Paper" is Whelan and Burre (2024), who perturb the training set once, as only the
# "-once" methods do here. docs/methods.md has the other differences.
METHODS = {
    "n-fgsm": ("Strong noise and one step (de Jorge et al., 2022)", Phase(search=NoisyFgsm())),
    "fast-fgsm": ("A random start and one step (Wong et al., 2020)", _FAST_FGSM),
    "pgd": ("Ten steps from a random start (Madry et al., 2018)", _PGD),
    "trades": ("Keeps the output steady under attack (Zhang et al., 2019)", replace(_PGD, loss=Trades())),
    "mart": ("Stresses the images that are wrong when clean (Wang et al., 2020)", replace(_PGD, loss=Mart())),
    "transferred": ("Examples made once on another model, --source", replace(_PGD, examples="transferred")),
    "clean": ("Paper: fine-tuning with no attack", Phase(paper_eps=0.03)),
    "fgsm": ("Paper: one step, eps 0.1", _FGSM),
    "bim": ("Paper: ten steps of eps / 3, eps 0.03", _BIM),
    "bim-kurakin": ("Paper: bim with Kurakin's rule for the step count", replace(_BIM, search=KurakinBim())),
    "fgsm-once": ("Paper: fgsm on a training set that is perturbed once", replace(_FGSM, examples="once")),
    "bim-once": ("Paper: bim on a training set that is perturbed once", replace(_BIM, examples="once")),
    "stochastic": ("Paper: bim, with 15% of the batches left clean", replace(_BIM, clean=0.15)),
    "stochastic-epoch": ("Paper: bim, with 15% of the epochs left clean", replace(_BIM, clean=0.15, per_epoch=True)),
    "ddpm": (
        "Paper: only --generated images, labelled by the model itself",
        Phase(examples="generated", paper_eps=0.1),
    ),
}

SEQUENCES = {
    "fgsm-bim": "fgsm,bim",
    "fgsm-stochastic": "fgsm,stochastic",
    "stochastic-fgsm": "stochastic,fgsm",
    "fgsm-ddpm": "fgsm,ddpm",
}

MODIFIERS: dict[str, WeightPerturbation | TrainingLoss] = {"awp": WeightPerturbation(), "gce": Generalised()}


def parse_recipe(recipe: str) -> list[Phase]:
    text = re.sub(r"\s", "", recipe).lower()
    text = "n-fgsm+gce" if text == AUTO else SEQUENCES.get(text, text)
    return [_phase(part) for part in re.split(r",(?![^(]*\))", text)]


def _phase(text: str) -> Phase:
    (method, options), *modifiers = terms(text, "trades(steps=3)+awp")
    if method not in METHODS:
        raise unknown("recipe", method, [*METHODS, *SEQUENCES])
    phase = replace(METHODS[method][1], name=text)
    changes: dict[str, Any] = {}
    parts = {name: part for name in ("search", "loss") if (part := getattr(phase, name)) is not None}
    known = [*_PHASE_OPTIONS, *(key for part in parts.values() for key in options_of(part))]
    if wrong := [key for key in options if key not in known]:
        raise unknown(f"option of {method}", wrong[0], known)
    for name, part in parts.items():
        own_options = {key: options.pop(key) for key in options_of(part) if key in options}
        changes[name] = configured(part, method, own_options)
    for modifier, settings in modifiers:
        if modifier not in MODIFIERS:
            raise unknown("recipe modifier", modifier, MODIFIERS)
        added = configured(MODIFIERS[modifier], modifier, settings)
        is_loss = isinstance(added, TrainingLoss)
        require(not is_loss or phase.loss == Standard(), f"{method} has its own loss, so it cannot take +{modifier}.")
        changes["loss" if is_loss else "awp"] = added
    return configured(replace(phase, **changes), method, options)
