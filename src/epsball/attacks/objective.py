"""What an attack maximises: a loss, seen through input views, model edits and exits."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

import torch
from torch import Tensor

from epsball.attacks.edits.heads import Heads
from epsball.core.batch import chunks, joined, normalised, per_image, select
from epsball.core.grammar import Bounded
from epsball.core.losses import CrossEntropy, Goal, Loss
from epsball.core.rng import Rng
from epsball.models.fast.model import FastModel
from epsball.runtime.messages import require

if TYPE_CHECKING:
    from epsball.attacks.attack import Attack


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
    attempt: Rng
    """Random draws for each image that stay the same from step to step."""
    progress: float
    """The share of its steps that the search has taken."""
    radii: Tensor | None = None
    """In place of `radius`, one for each image, from a search that has no one budget."""


class JobData(Protocol):
    """What a part or a search may take from a job's data before the attack runs."""

    def examples(self) -> tuple[Tensor, Tensor]:
        """A few images from all over the data, and their labels."""

    def heads(self, own: Sequence[Heads]) -> tuple[Heads, ...]:
        """For each member of the source: one of the part's `own`, or else of the job's, or else new ones."""

    def trained(self, kind: str, train: Callable[[Iterator[Any]], Tensor]) -> Tensor:
        """What `train` makes of one random batch for each step of the search, each as a Problem."""


class Fittable(Bounded):
    def fitted(self, data: JobData) -> Self:
        """The same, with whatever it needs from the data."""
        return self


class Part(Bounded, ABC):
    """What follows a `+` in an attack, other than a loss."""

    @abstractmethod
    def added_to(self, attack: "Attack") -> "Attack": ...


@dataclass(frozen=True, kw_only=True)
class View(Part, Fittable):
    """A differentiable, usually random, change to the images before the model sees them."""

    copies: int = 1
    """Passes in each step. Those of several views multiply."""

    fuses_logits: ClassVar[bool] = False
    """Whether the copies' logits are averaged, where the default averages their gradients."""

    def added_to(self, attack: "Attack") -> "Attack":
        return attack.with_objective(views=(*attack.objective.views, self))

    @abstractmethod
    def __call__(self, images: Tensor, at: Pass) -> Tensor: ...


class Edit(Part, Fittable):
    """A change inside the model that lasts for one pass."""

    remembers: ClassVar[bool] = False
    """Whether it keeps something in `memory`, so that an image's copies must come one after another."""

    def added_to(self, attack: "Attack") -> "Attack":
        return attack.with_objective(edits=(*attack.objective.edits, self))

    def obstacle(self, fast_model: FastModel) -> str | None:
        """Why it cannot be made to this model, if it cannot."""
        return None

    @abstractmethod
    def applied(self, surrogate: FastModel, at: Pass) -> AbstractContextManager[object]: ...


@dataclass(frozen=True)
class Exits(Part, Fittable):
    """Where logits are read, and how several sets of them are combined. The default reads the model's output only."""

    combine: str = "logits"
    """Average the exits' "logits", their "losses", or their L1-normalised "gradients"."""

    def __post_init__(self) -> None:
        known = self.combine in ("logits", "losses", "gradients")
        require(known, f"combine is logits, losses or gradients, not {self.combine!r}.")

    def added_to(self, attack: "Attack") -> "Attack":
        require(attack.objective.exits == Exits(), f"{attack.name} reads every block twice. Use se or tr, not both.")
        return attack.with_objective(exits=self)

    def obstacle(self, fast_model: FastModel) -> str | None:
        """Why they cannot be read on this model, if they cannot."""
        return None

    def read(self, fast_model: FastModel, images: Tensor) -> Tensor:
        """[exits, images, classes] logits, of which the last are the model's own."""
        return fast_model(images)[None]

    def terms(self, logits: Tensor, loss: Loss, goal: Goal) -> list[Tensor]:
        """Per-image losses, each of which gets its own backward pass."""
        if len(logits) == 1 or self.combine == "logits":
            return [loss(logits.mean(0), goal)]
        each = [loss(exit_logits, goal) for exit_logits in logits]
        return each if self.combine == "gradients" else [torch.stack(each).mean(0)]


@dataclass(frozen=True)
class ObjectiveValue:
    """The objective at some images. `margin` is positive where the fast model is fooled."""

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

    def obstacle(self, fast_model: FastModel) -> str | None:
        """Why a part cannot be used on this model. In an ensemble, an edit goes to the members that take it."""
        for edit in self.edits:
            if all(obstacles := [edit.obstacle(member) for member in fast_model.members]):
                return obstacles[0]
        return next(filter(None, map(self.exits.obstacle, fast_model.members)), None)

    def fitted(self, data: JobData) -> "Objective":
        return replace(
            self,
            exits=self.exits.fitted(data),
            views=tuple(view.fitted(data) for view in self.views),
            edits=tuple(edit.fitted(data) for edit in self.edits),
        )

    def passes(self, fast_model: FastModel) -> int:
        """What one evaluation costs."""
        return self._averaged_copies(fast_model) * self._fused_copies * len(fast_model.members)

    def _averaged_copies(self, fast_model: FastModel) -> int:
        return math.prod(view.copies for view in self.views if not view.fuses_logits) * fast_model.eot_samples

    @property
    def _fused_copies(self) -> int:
        return math.prod(view.copies for view in self.views if view.fuses_logits)

    def read(self, fast_model: FastModel, images: Tensor, at: Pass, *, gradient: bool) -> ObjectiveValue:
        """Runs one batch at a time, so memory grows with no image or copy. Without `gradient`, that is empty."""
        has_copies = self._averaged_copies(fast_model) > 1
        evaluate = self._mean_over_copies if has_copies else self._one_copy

        def read_batch(rows: slice) -> ObjectiveValue:
            batch = (images, at) if rows == slice(0, len(images)) else select((images, at), rows)
            return evaluate(fast_model, *batch, gradient)

        return joined(fast_model.classifier.in_batches(len(images), read_batch, divisible=has_copies))

    def _mean_over_copies(self, fast_model: FastModel, images: Tensor, at: Pass, gradient: bool) -> ObjectiveValue:
        """A few images fill the model's batch with their copies."""
        count, copies = len(images), self._averaged_copies(fast_model)
        together = 1 if any(edit.remembers for edit in self.edits) else fast_model.classifier.batch_size // count
        totals: dict[str, Any] = {}
        for some in chunks(copies, max(together, 1)):
            places = torch.arange(some.start * count, some.stop * count, device=images.device)
            copy = places // count
            stacked, stacked_at = select((images, at), places % count)
            stacked_at = replace(stacked_at, rng=stacked_at.rng.of_copy(copy), copy=copy)
            for name, values in vars(self._one_copy(fast_model, stacked, stacked_at, gradient)).items():
                totals[name] = totals.get(name, 0) + values.unflatten(0, (-1, count)).sum(0)
        return ObjectiveValue(**{name: total / copies for name, total in totals.items()})

    def _one_copy(self, fast_model: FastModel, images: Tensor, at: Pass, gradient: bool) -> ObjectiveValue:
        """One loss for the exits of each fused copy, through each member of an ensemble."""
        leaf = images.detach().requires_grad_(gradient)
        with torch.set_grad_enabled(gradient):
            exits = [
                self._exits(fast_model, member, leaf, replace(at, rng=at.rng.at(0, fused, member.place)), fused)
                for fused in range(self._fused_copies)
                for member in fast_model.members
            ]
            terms = self.exits.terms(torch.cat(exits), self.loss, at.goal)
            own_logits = torch.stack([logits[-1].detach() for logits in exits]).mean(0)
            return ObjectiveValue(
                loss=torch.stack(terms).detach().mean(0),
                margin=at.goal.margin(own_logits),
                gradient=_gradient(terms, leaf, fast_model.dtype) if gradient else images.new_empty(len(images), 0),
            )

    def _exits(self, fast_model: FastModel, member: FastModel, images: Tensor, at: Pass, fused: int) -> Tensor:
        """One pass: the views, an ensemble's own defences and resize, and then the member with its edits."""
        # A copy's number has one digit for each view. Fused copies are counted apart from the averaged ones.
        numbers = [at.copy, torch.full_like(at.copy, fused)] if self.views else []
        for index, view in enumerate(self.views):
            number = numbers[view.fuses_logits]
            numbers[view.fuses_logits] = number // view.copies
            images = view(images, replace(at, rng=at.rng.at("view", index), copy=number % view.copies))
        if fast_model.ensemble:
            images = fast_model.classifier.model.prepared(images)
        with ExitStack() as edits:
            for index, edit in enumerate(self.edits):
                if edit.obstacle(member) is None:
                    edits.enter_context(edit.applied(member, replace(at, rng=at.rng.at("edit", index))))
            return self.exits.read(member, images)


def _gradient(terms: list[Tensor], images: Tensor, dtype: torch.dtype) -> Tensor:
    """Losses are summed, so that an image's gradient does not depend on its batch."""
    is_scaled = dtype == torch.float16  # the gradient of a small loss would underflow
    gradients = []
    for term in terms:
        scale = 64 / term.detach().abs().clamp(1e-6, 1) if is_scaled else torch.ones_like(term)
        gradient = torch.autograd.grad(term, images, scale, retain_graph=term is not terms[-1])[0]
        gradients.append((gradient / per_image(scale) if is_scaled else gradient).nan_to_num(0, 1e30, -1e30))
    return gradients[0] if len(terms) == 1 else torch.stack([normalised(one, 1) for one in gradients]).mean(0)
