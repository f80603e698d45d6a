"""What a model offers an attacker."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from epsball.runtime.messages import require, unknown

Access = Literal["labels", "scores", "gradients"]

_RISING: tuple[Access, ...] = ("labels", "scores", "gradients")


@dataclass(frozen=True)
class Capabilities:
    """The diagnosis fills it in, `epsball.load(..., capabilities=...)` overrides it, and suites choose from it."""

    access: Access
    """The most that an attack can read."""
    random: bool = False
    """The same image gets other scores in another pass."""
    batch_dependent: bool = False
    """An image's scores depend on the others in its batch."""

    def offers(self, access: Access) -> bool:
        return _RISING.index(self.access) >= _RISING.index(access)


def checked_overrides(given: Mapping[str, Any]) -> dict[str, Any]:
    """Gradients cannot be claimed, only withheld."""
    allowed: dict[str, list[Any]] = {"access": ["scores"], "random": [True, False], "batch_dependent": [True, False]}
    for name, value in given.items():
        if name not in allowed:
            raise unknown("capability", name, allowed)
        require(value in allowed[name], f"The capability {name!r} can be set to {allowed[name]}, not to {value!r}.")
    return dict(given)
