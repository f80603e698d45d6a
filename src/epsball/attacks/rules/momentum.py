"""Rules that remember earlier gradients."""

from dataclasses import dataclass

import torch
from torch import Tensor

from epsball.attacks.rules import Position, Rule
from epsball.core.batch import normalised
from epsball.core.grammar import within


@dataclass(frozen=True)
class Momentum(Rule):
    """A running sum of L1-normalised gradients (Dong et al., 2018)."""

    decay: float = within("[0, inf)", 1.0)
    """The paper's mu."""

    order = 2

    def replaces(self, other: Rule) -> bool:
        return isinstance(other, Momentum)

    def init(self, clean: Tensor) -> Tensor:
        return torch.zeros_like(clean)

    def update(self, gradient: Tensor, memory: Tensor, at: Position) -> tuple[Tensor, Tensor]:
        velocity = normalised(gradient, 1).add_(memory, alpha=self.decay)
        return velocity, velocity


@dataclass(frozen=True)
class Nesterov(Momentum):
    """Momentum that takes its gradient where it is heading (Lin et al., 2020).

    The look-ahead uses gradients that are normalised to a mean size of 1, not to a sum of 1.
    """

    def probe(self, memory: Tensor, at: Position) -> Tensor:
        return at.images.add(memory, alpha=self.decay * at.step_size * memory[0].numel())
