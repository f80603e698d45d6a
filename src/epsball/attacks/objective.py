"""What an attack maximises: a loss, seen through input views, block edits and exits."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from epsball.losses import CrossEntropy, Goal, Loss
from epsball.messages import require
from epsball.models.surrogate import Surrogate
from epsball.rng import Rng
from epsball.rows import chunks, normalised, select


class View(ABC):
    """A differentiable, usually random, change to the images before the model sees them."""

    @abstractmethod
    def __call__(self, images: Tensor, rng: Rng) -> Tensor: ...


class Edit(ABC):
    """A change inside the model that lasts for one pass."""

    @abstractmethod
    def applied(self, surrogate: Surrogate, rng: Rng) -> AbstractContextManager[object]: ...


@dataclass(frozen=True)
class Exits:
    """Where logits are read, and how several readings are combined. The default reads the model's output only."""

    combine: str = "logits"
    """Average the exits' "logits", their "losses", or their L1-normalised "gradients"."""

    def __post_init__(self) -> None:
        known = self.combine in ("logits", "losses", "gradients")
        require(known, f"combine is logits, losses or gradients, not {self.combine!r}.")

    def check(self, surrogate: Surrogate) -> None:
        """Raises if the exits cannot be read on this model."""

    def read(self, surrogate: Surrogate, images: Tensor) -> Tensor:
        """[exits, images, classes] logits, of which the last are the model's own."""
        return surrogate(images)[None]

    def terms(self, logits: Tensor, loss: Loss, goal: Goal) -> list[Tensor]:
        """Per-image losses, each of which gets its own backward pass."""
        if len(logits) == 1 or self.combine == "logits":
            return [loss(logits.mean(0), goal)]
        each = [loss(exit_logits, goal) for exit_logits in logits]
        return each if self.combine == "gradients" else [torch.stack(each).mean(0)]


@dataclass(frozen=True)
class Reading:
    """The objective at some images. `margin` is positive where the surrogate is fooled."""

    loss: Tensor
    margin: Tensor
    gradient: Tensor


@dataclass(frozen=True)
class Objective:
    loss: Loss = field(default_factory=CrossEntropy)
    views: tuple[View, ...] = ()
    edits: tuple[Edit, ...] = ()
    exits: Exits = field(default_factory=Exits)
    copies: int = 1
    """Independent draws of the views and edits that are averaged in each reading."""

    def __post_init__(self) -> None:
        require(self.copies >= 1, f"copies must be at least 1, not {self.copies}.")

    def passes(self, surrogate: Surrogate) -> int:
        return self.copies * surrogate.samples

    def read(self, surrogate: Surrogate, images: Tensor, goal: Goal, rng: Rng, *, gradient: bool) -> Reading:
        """Runs one batch and one copy at a time, so memory depends on neither. Without `gradient`, that is empty."""
        passes = self.passes(surrogate)
        parts = []
        for rows in chunks(len(images), surrogate.classifier.batch_size):
            batch, batch_goal, batch_rng = images[rows], select(goal, rows), replace(rng, keys=rng.keys[rows])
            total = self._read_once(surrogate, batch, batch_goal, batch_rng.at(0), gradient)
            for copy in range(1, passes):
                more = self._read_once(surrogate, batch, batch_goal, batch_rng.at(copy), gradient)
                total = [a + b for a, b in zip(total, more, strict=True)]
            parts.append(total if passes == 1 else [value / passes for value in total])
        return Reading(*(parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))))

    def _read_once(self, surrogate: Surrogate, images: Tensor, goal: Goal, rng: Rng, gradient: bool) -> list[Tensor]:
        leaf = seen = images.detach().requires_grad_(gradient)
        with torch.set_grad_enabled(gradient), ExitStack() as edits:
            for index, view in enumerate(self.views):
                seen = view(seen, rng.at("view", index))
            for index, edit in enumerate(self.edits):
                edits.enter_context(edit.applied(surrogate, rng.at("edit", index)))
            logits = self.exits.read(surrogate, seen)
            terms = self.exits.terms(logits, self.loss, goal)
            slope = _gradient(terms, leaf, surrogate.dtype) if gradient else images.new_empty(len(images), 0)
        return [torch.stack(terms).detach().mean(0), goal.margin(logits[-1].detach()), slope]


def _gradient(terms: list[Tensor], images: Tensor, dtype: torch.dtype) -> Tensor:
    """Losses are summed, so that an image's gradient does not depend on its batch."""

    def of(term: Tensor) -> Tensor:
        weights = torch.ones_like(term)
        if dtype == torch.float16:  # the gradient of a small loss would underflow
            weights = 64 / term.detach().abs().clamp(1e-6, 1)
        slope = torch.autograd.grad(term, images, weights, retain_graph=term is not terms[-1])[0]
        return (slope / weights.view(-1, 1, 1, 1) if dtype == torch.float16 else slope).nan_to_num(0, 1e30, -1e30)

    if len(terms) == 1:
        return of(terms[0])
    return torch.stack([normalised(of(term), 1) for term in terms]).mean(0)
