"""What an attack maximises: a loss, seen through input views, model edits and exits."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from epsball.core.batch import chunks, normalised, select
from epsball.core.losses import CrossEntropy, Goal, Loss
from epsball.core.rng import Rng
from epsball.models.fast.model import FastModel
from epsball.runtime.messages import require


@dataclass(frozen=True)
class Memory:
    """Tensors that last from one pass to the next, with a row for each image of a pool."""

    places: Tensor
    size: int
    store: dict[object, Tensor] = field(default_factory=dict)

    @classmethod
    def empty(cls, images: Tensor) -> "Memory":
        return cls(torch.arange(len(images), device=images.device), len(images))

    def accumulate(self, key: object, value: Tensor, decay: float) -> Tensor:
        """`value` plus `decay` times what the last call with this key returned."""
        if key not in self.store:
            self.store[key] = value.new_zeros(self.size, *value.shape[1:])
        total = value.add(self.store[key][self.places], alpha=decay)
        self.store[key][self.places] = total.detach()
        return total


@dataclass(frozen=True)
class Pass:
    """One trip of a batch through the model, as a view or an edit sees it."""

    rng: Rng
    """Random draws for each image, new for every step, copy and part."""
    clean: Tensor
    goal: Goal
    radius: float
    """How far the budget lets a typical value move: eps, under linf."""
    memory: Memory
    copy: Tensor
    """For each image, which of the view's `copies` this is."""


@dataclass(frozen=True, kw_only=True)
class View(ABC):
    """A differentiable, usually random, change to the images before the model sees them."""

    copies: int = 1
    """Passes in each step. Those of several views multiply."""

    fuses_logits: ClassVar[bool] = False
    """Whether the copies' logits are averaged, where the default averages their gradients."""

    @abstractmethod
    def __call__(self, images: Tensor, at: Pass) -> Tensor: ...


class Edit(ABC):
    """A change inside the model that lasts for one pass."""

    remembers: ClassVar[bool] = False
    """Whether it keeps something in `memory`, so that an image's copies must come one after another."""

    def obstacle(self, surrogate: FastModel) -> str | None:
        """Why it cannot be made to this model, if it cannot."""
        return None

    @abstractmethod
    def applied(self, surrogate: FastModel, at: Pass) -> AbstractContextManager[object]: ...


@dataclass(frozen=True)
class Exits:
    """Where logits are read, and how several readings are combined. The default reads the model's output only."""

    combine: str = "logits"
    """Average the exits' "logits", their "losses", or their L1-normalised "gradients"."""

    def __post_init__(self) -> None:
        known = self.combine in ("logits", "losses", "gradients")
        require(known, f"combine is logits, losses or gradients, not {self.combine!r}.")

    def obstacle(self, surrogate: FastModel) -> str | None:
        """Why they cannot be read on this model, if they cannot."""
        return None

    def read(self, surrogate: FastModel, images: Tensor) -> Tensor:
        """[exits, images, classes] logits, of which the last are the model's own."""
        return surrogate(images)[None]

    def terms(self, logits: Tensor, loss: Loss, goal: Goal) -> list[Tensor]:
        """Per-image losses, each of which gets its own backward pass."""
        if len(logits) == 1 or self.combine == "logits":
            return [loss(logits.mean(0), goal)]
        each = [loss(exit_logits, goal) for exit_logits in logits]
        return each if self.combine == "gradients" else [torch.stack(each).mean(0)]


@dataclass(frozen=True)
class ObjectiveValue:
    """The objective at some images. `margin` is positive where the surrogate is fooled."""

    loss: Tensor
    margin: Tensor
    gradient: Tensor


@dataclass(frozen=True)
class Objective:
    """Its gradient is the mean over the copies of its views."""

    loss: Loss = field(default_factory=CrossEntropy)
    views: tuple[View, ...] = ()
    edits: tuple[Edit, ...] = ()
    exits: Exits = field(default_factory=Exits)

    def __post_init__(self) -> None:
        require(all(1 <= view.copies <= 10_000 for view in self.views), "copies must be from 1 to 10,000.")

    def obstacle(self, surrogate: FastModel) -> str | None:
        """Why a part cannot be used on this model. In an ensemble, an edit goes to the members that take it."""
        for edit in self.edits:
            obstacles = [edit.obstacle(member) for member in surrogate.members]
            if all(obstacles):
                return obstacles[0]
        return next(filter(None, map(self.exits.obstacle, surrogate.members)), None)

    def passes(self, surrogate: FastModel) -> int:
        """What one reading costs."""
        return self._copies(False) * self._copies(True) * surrogate.eot_samples * len(surrogate.members)

    def read(self, surrogate: FastModel, images: Tensor, at: Pass, *, gradient: bool) -> ObjectiveValue:
        """Runs one batch at a time, so memory grows with no image or copy. Without `gradient`, that is empty."""
        rounds, classifier = self._copies(False) * surrogate.eot_samples, surrogate.classifier

        def read_batch(rows: slice) -> list[Tensor]:
            batch, batch_at = (images, at) if rows == slice(0, len(images)) else select((images, at), rows)
            if rounds == 1:
                return self._read_once(surrogate, batch, batch_at, gradient)
            # A few images fill the batch with their copies.
            together = 1 if any(edit.remembers for edit in self.edits) else max(classifier.batch_size // len(batch), 1)
            total: list[Any] = [0, 0, 0]
            for some in chunks(rounds, together):
                places = torch.arange(some.start * len(batch), some.stop * len(batch), device=batch.device)
                copies, stacked = select((batch, batch_at), places % len(batch))
                stacked = replace(stacked, rng=stacked.rng.of_copy(places // len(batch)), copy=places // len(batch))
                values = self._read_once(surrogate, copies, stacked, gradient)
                total = [a + b.unflatten(0, (-1, len(batch))).sum(0) for a, b in zip(total, values, strict=True)]
            return [value / rounds for value in total]

        parts = classifier.in_batches(len(images), read_batch, divisible=rounds > 1)
        return ObjectiveValue(*(parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))))

    def _copies(self, fused: bool) -> int:
        return math.prod(view.copies for view in self.views if view.fuses_logits == fused)

    def _read_once(self, surrogate: FastModel, images: Tensor, at: Pass, gradient: bool) -> list[Tensor]:
        leaf = images.detach().requires_grad_(gradient)
        with torch.set_grad_enabled(gradient):
            readings = list(self._logits(surrogate, leaf, at))
            terms = self.exits.terms(torch.cat(readings), self.loss, at.goal)
            slope = _gradient(terms, leaf, surrogate.dtype) if gradient else images.new_empty(len(images), 0)
        own = torch.stack([logits[-1].detach() for logits in readings]).mean(0)
        return [torch.stack(terms).detach().mean(0), at.goal.margin(own), slope]

    def _logits(self, surrogate: FastModel, images: Tensor, at: Pass) -> Iterator[Tensor]:
        """The exits of every pass that shares one loss: each fused copy, through each member of an ensemble."""
        for fused in range(self._copies(True)):
            for place, member in enumerate(surrogate.members):
                rng, seen, counters = (
                    at.rng.at(0, fused, place),
                    images,
                    [at.copy, at.copy * 0 + fused] if self.views else [],
                )
                for index, view in enumerate(self.views):
                    counter = counters[view.fuses_logits]
                    counters[view.fuses_logits] = counter // view.copies
                    seen = view(seen, replace(at, rng=rng.at("view", index), copy=counter % view.copies))
                seen = seen if member is surrogate else surrogate.classifier.model.defended(seen)
                with ExitStack() as edits:
                    for index, edit in enumerate(self.edits):
                        if edit.obstacle(member) is None:
                            edits.enter_context(edit.applied(member, replace(at, rng=rng.at("edit", index))))
                    logits = self.exits.read(member, seen)
                yield logits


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
