"""An attack: an objective and a search."""

import re
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any

from torch import Tensor

from epsball.attacks.driver import Search
from epsball.attacks.objective import Objective, Part
from epsball.attacks.searches.ascent import Ascent
from epsball.core.grammar import Bounded, within
from epsball.core.hashing import digest
from epsball.core.losses import Loss
from epsball.core.threats import Threat
from epsball.models.fast.model import FastModel
from epsball.runtime.messages import option, require

_LONGEST_STEP = 10**7


@dataclass(frozen=True)
class Attack(Bounded):
    """What a string such as "mim+se+ma" stands for. Add a view, edit, exits, rule or loss with `+`."""

    search: Search[Any] = field(default_factory=Ascent)
    objective: Objective = field(default_factory=Objective)
    restarts: int = within("[1, inf)", 1)
    """Attempts from different random draws, each on the images that are left."""
    rivals: int = within("[0, inf)", 0)
    """If set, an untargeted attack aims in turn at this many of the likeliest other classes."""
    passes: int | None = within("[1, inf)", None)
    """If set, the search takes as many steps as fit into this many passes of each image through a model."""
    name: str = field(default="custom", compare=False)
    fixed: tuple[str, ...] = field(default=(), compare=False, repr=False, metadata={"described": False})
    """The options of the search that a job's own leave alone."""

    def __add__(self, part: Part | Loss) -> "Attack":
        return self.including(part, getattr(part, "__name__", type(part).__name__).lower())

    def including(self, part: Part | Loss, label: str) -> "Attack":
        named = replace(self, name=f"{self.name}+{label}")
        if hasattr(part, "added_to"):
            return part.added_to(named)
        return named.with_objective(loss=part)  # which may be a plain function

    def with_objective(self, **changes: Any) -> "Attack":
        return replace(self, objective=replace(self.objective, **changes))

    def with_search(self, **changes: Any) -> "Attack":
        return replace(self, search=replace(self.search, **changes))

    def obstacle(self, fast_model: FastModel, threat: Threat) -> str | None:
        """Why it cannot run on this model or under this threat, if it cannot."""
        if not self.search.fits(threat):
            choices = " or ".join(option("norm", norm) for norm in self.search.norms)
            return f"{self.name} does not work under {threat.norm}." + (choices and f" It works with {choices}.")
        if self.search.needs_gradients and not fast_model.capabilities.offers("gradients"):
            others = f"square or nes for scores, cgba or rays for labels, or {option('gradients_from')}"
            return f"{self.name} needs gradients, and {fast_model.name} gives none. Use {others}."
        return self.objective.obstacle(fast_model)

    def with_steps(self, steps: int | None, step_size: float | None, passes: int | None = None) -> "Attack":
        """With a job's `steps`, `step_size` and `passes`, wherever the attack has not set its own."""
        require(steps is None or passes is None, f"Give {option('steps')} or {option('passes')}, not both.")
        attack = self
        if "steps" not in self.fixed and self.passes is None:
            attack = replace(self, passes=passes) if steps is None else self.with_search(steps=steps)
        if step_size is None or "step_size" in self.fixed:
            return attack
        require(step_size <= _LONGEST_STEP, f"The step size can be at most {_LONGEST_STEP:,}, not {step_size:g}.")
        require(hasattr(self.search, "step_size"), f"{self.name} chooses its own step size.")
        return attack.with_search(step_size=step_size)

    def settled(self, fast_model: FastModel, threat: Threat) -> "Attack":
        """The attack as it runs on this source."""
        return self.search.settled(self, fast_model, threat)

    def within_passes(self, fast_model: FastModel) -> "Attack":
        """With as many steps as its `passes` pay for."""
        if self.passes is None:
            return self
        attempts = self.restarts * max(min(self.rivals, fast_model.classifier.classes - 1), 1)
        steps = self.search.steps_within(self.passes // (self.objective.passes(fast_model) * attempts))
        require(
            steps >= 1,
            f"One step of {self.name} costs more than {self.passes} passes. Allow more, or use fewer copies.",
        )
        return self.with_search(steps=steps)


def describe(value: Any) -> Any:
    """Every setting of an attack or another dataclass, in a form fit for JSON."""
    if is_dataclass(value):
        hidden = [item.name for item in fields(value) if not item.metadata.get("described", True)]
        settings = {name: describe(item) for name, item in vars(value).items() if name not in hidden}
        return {"type": type(value).__name__, **settings}
    if isinstance(value, Tensor):
        return digest(value)[:16]
    if isinstance(value, tuple):
        return [describe(item) for item in value]
    if isinstance(value, bool | int | float | str | None):
        return value
    # An address differs from run to run.
    return getattr(value, "__name__", None) or re.sub(r" at 0x\w+", "", repr(value))


def is_own(value: Any) -> bool:
    """Whether it is made of epsball's classes alone, so that `describe` says all there is to it."""
    if isinstance(value, tuple):
        return all(map(is_own, value))
    if type(value).__module__.startswith("epsball."):
        return not is_dataclass(value) or is_own(tuple(vars(value).values()))
    return isinstance(value, bool | int | float | str | Tensor | None)
