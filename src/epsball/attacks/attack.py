"""An attack: an objective and a search."""

import dataclasses
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from epsball.attacks.driver import Search
from epsball.attacks.edits.heads import Heads
from epsball.attacks.objective import Edit, Exits, Objective, View
from epsball.attacks.rules import Momentum, Rule
from epsball.attacks.searches.ascent import Ascent
from epsball.core.hashing import digest
from epsball.core.losses import Loss
from epsball.core.threats import Threat
from epsball.models.fast.model import FastModel
from epsball.runtime.messages import EpsballError, option, require

_LONGEST_STEP = 10**7

Part = View | Edit | Exits | Rule | Loss


@dataclass(frozen=True)
class Attack:
    """What a string such as "mim+se+ma" stands for. Add a view, edit, exits, rule or loss with `+`."""

    search: Search[Any] = field(default_factory=Ascent)
    objective: Objective = field(default_factory=Objective)
    restarts: int = 1
    """Attempts from different random draws, each on the images that are left."""
    rivals: int = 0
    """If set, an untargeted attack aims in turn at this many of the likeliest other classes."""
    passes: int | None = None
    """If set, the search takes as many steps as fit into this many passes of each image through a model."""
    name: str = field(default="custom", compare=False)

    def __post_init__(self) -> None:
        require(self.restarts >= 1 and self.rivals >= 0, "restarts must be at least 1, and rivals at least 0.")
        require(self.passes is None or self.passes >= 1, f"An attack needs at least 1 pass, not {self.passes}.")

    def __add__(self, part: Part) -> "Attack":
        return self.including(part, getattr(part, "__name__", type(part).__name__).lower())

    def including(self, part: Part, label: str) -> "Attack":
        search, objective = self.search, self.objective
        if isinstance(part, View):
            objective = replace(objective, views=(*objective.views, part))
        elif isinstance(part, Edit):
            objective = replace(objective, edits=(*objective.edits, part))
        elif isinstance(part, Exits):
            require(objective.exits == Exits(), f"{self.name} already reads every block. Use se or tr, not both.")
            objective = replace(objective, exits=part)
        elif not isinstance(part, Rule):
            objective = replace(objective, loss=part)
        elif isinstance(search, Ascent):
            kept = [rule for rule in search.rules if not (isinstance(rule, Momentum) and isinstance(part, Momentum))]
            rules = sorted((*kept, part), key=lambda rule: rule.order)
            search = replace(search, rules=tuple(rules))
        else:
            raise EpsballError(f"{label} shapes the steps of bim, pgd or mim. It cannot be added to {self.name}.")
        return replace(self, search=search, objective=objective, name=f"{self.name}+{label}")

    def obstacle(self, fast_model: FastModel, threat: Threat) -> str | None:
        """Why it cannot run on this model or under this threat, if it cannot."""
        if threat.norm not in self.search.norms:
            return f"{self.name} works with {' or '.join(option('norm', norm) for norm in self.search.norms)}."
        if self.search.needs_gradients and not fast_model.capabilities.offers("gradients"):
            return f"{self.name} needs gradients, and {fast_model.name} gives none. Use square or nes."
        return self.objective.obstacle(fast_model)

    def with_steps(self, steps: int | None, step_size: float | None, passes: int | None = None) -> "Attack":
        """A job's `steps`, `step_size` and `passes`. They leave alone what the attack's own name has fixed."""
        require(steps is None or passes is None, "Give --steps or --passes, not both.")
        base = self.name.partition("+")[0]
        changes: dict[str, Any] = {}
        fixed = base == "fgsm" or "steps=" in base or self.passes is not None
        if steps is not None and not fixed:
            changes["steps"] = steps
        if step_size is not None and base != "fgsm" and "step_size=" not in base:
            require(step_size <= _LONGEST_STEP, f"The step size can be at most {_LONGEST_STEP:,}, not {step_size:g}.")
            require(hasattr(self.search, "step_size"), f"{base} chooses its own step size.")
            changes["step_size"] = step_size
        return replace(self, search=replace(self.search, **changes), passes=self.passes if fixed else passes)


def describe(value: Any) -> Any:
    """Every setting of an attack or another dataclass, in a form fit for JSON."""
    if dataclasses.is_dataclass(value):
        return {"type": type(value).__name__, **{name: describe(item) for name, item in vars(value).items()}}
    if isinstance(value, Tensor):
        return digest(value)[:16]
    if isinstance(value, tuple):
        return [describe(item) for item in value]
    return value if isinstance(value, bool | int | float | str | None) else getattr(value, "__name__", repr(value))


def is_own(value: Any) -> bool:
    """Whether an attack is made of epsball's parts alone, so that `describe` says all there is to it."""
    if dataclasses.is_dataclass(value):
        return type(value).__module__.startswith("epsball.") and all(map(is_own, vars(value).values()))
    if isinstance(value, tuple):
        return all(map(is_own, value))
    return isinstance(value, bool | int | float | str | Tensor | Heads | None)
