"""Rules that choose where a gradient is taken, and reshape it before the step."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor

from epsball.attacks.objective import Part
from epsball.attacks.problem import Problem
from epsball.runtime.messages import require

if TYPE_CHECKING:
    from epsball.attacks.attack import Attack


@dataclass(frozen=True)
class Position:
    """Where the search stands, for rules that look around."""

    problem: Problem
    images: Tensor
    step: int
    step_size: float
    """How far a step moves a typical value."""

    def noise(self, radius: float, *site: int | str) -> Tensor:
        """Uniform, with `radius` in units of eps."""
        draws = self.problem.rng.at(self.step, *site).centred(*self.images.shape[1:])
        return draws.to(self.images.dtype).mul_(radius * self.problem.radius)

    def gradient(self, images: Tensor, *site: int | str) -> Tensor:
        return self.problem.gradient(images, self.step, *site).gradient


class Rule(Part):
    """A change to the gradient between the model and the step."""

    order: ClassVar[int] = 1
    """Rules that take more gradients come first, and momentum remembers what all others made of them."""

    @property
    def extra_gradients(self) -> int:
        """Those that `update` takes itself."""
        return 0

    def added_to(self, attack: "Attack") -> "Attack":
        rules: Any = getattr(attack.search, "rules", None)
        require(rules is not None, f"In {attack.name}, the last part shapes steps such as those of bim, pgd or mim.")
        kept = [rule for rule in rules if not self.replaces(rule)]
        return attack.with_search(rules=tuple(sorted([*kept, self], key=lambda rule: rule.order)))

    def replaces(self, other: "Rule") -> bool:
        return False

    def init(self, clean: Tensor) -> Any:
        """The rule's memory: None, or tensors with one row per image."""
        return None

    def probe(self, memory: Any, at: Position) -> Tensor:
        """Where the gradient for `update` is to be taken."""
        return at.images

    @abstractmethod
    def update(self, gradient: Tensor, memory: Any, at: Position) -> tuple[Tensor, Any]:
        """The new gradient and the new memory."""
