"""The one attack loop."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from epsball.attacks.problem import Problem, QueryCount
from epsball.core.batch import overwrite, per_image, reads_at_once, select
from epsball.core.threats import Threat
from epsball.models.capabilities import Access
from epsball.runtime.messages import EpsballError, require
from epsball.runtime.progress import Advance, ignore

_STEPS_BETWEEN_LOOKS = 8


@dataclass
class SearchState:
    """A search's progress. Every tensor, here and in subclasses, has one row per image."""

    images: Tensor
    """The latest point inside the ball."""
    margin: Tensor
    """The fast model's margin there: positive if it is fooled, and minus infinity if that is not known."""


S = TypeVar("S", bound=SearchState)


@dataclass(frozen=True)
class Search(ABC, Generic[S]):
    """A way of moving through the ball."""

    steps: int

    norms: ClassVar[tuple[str, ...]] = ("linf", "l2")
    needs: ClassVar[Access] = "gradients"
    """What it reads from the model. Given only labels, a search that wants scores still runs, blindly."""
    stops_early: ClassVar[bool] = True
    """Whether a white-box run may leave an image at the first point that fools the model."""
    needs_exact_scores: ClassVar[bool] = False
    """Whether it compares losses that differ by less than bf16's noise."""
    minimises_distance: ClassVar[bool] = False
    """Whether its answers lie only just past the decision boundary."""

    def __post_init__(self) -> None:
        require(self.steps >= 1, f"An attack needs at least 1 step, not {self.steps}.")

    @property
    def needs_gradients(self) -> bool:
        return self.needs == "gradients"

    def steps_within(self, readings: int) -> int:
        """The most steps that read the objective no more often than this."""
        raise EpsballError(f"{type(self).__name__.lower()} has no fixed cost per step. Limit it with --steps.")

    def suited_to(self, threat: Threat) -> "Search[S]":
        """The search as it is run, for one whose number of steps depends on the budget."""
        return self

    @abstractmethod
    def init(self, problem: Problem) -> S: ...

    @abstractmethod
    def step(self, state: S, problem: Problem, index: int) -> S:
        """The next state. It may reuse the old one's tensors."""

    def result(self, state: S) -> Tensor:
        """The answer for images that were not left early."""
        return state.images


Verifier = Callable[[Tensor, Problem], Tensor]
"""Says which images really fool the unmodified model."""

EarlyStop = Callable[[int, Tensor, Tensor], Tensor | None]
"""Given the step, the running images' places in the pool and their best margins, says which ones to give up."""


@dataclass(frozen=True)
class Outcome:
    images: Tensor
    solved: Tensor
    """The referee confirmed these images."""
    closest: Tensor
    """The best margin seen on the way. It is infinite where a solved image has no finite scores."""
    count: QueryCount


def run(
    search: Search[Any],
    problem: Problem,
    verifier: Verifier | None = None,
    early_stop: EarlyStop | None = None,
    advance: Advance = ignore,
) -> Outcome:
    """Runs a search. With a referee, solved images leave the pool, which keeps the model's batches full of work."""
    clean = problem.clean
    places = torch.arange(len(clean), device=clean.device)
    closest = problem.unknown_margin()
    outcome = Outcome(
        clean.clone(), torch.zeros_like(places, dtype=torch.bool), closest.clone(), QueryCount.empty(clean)
    )
    outcome.count.put(places, problem.count)

    def record(rows: Tensor | slice, images: Tensor) -> None:
        outcome.images[places[rows]] = images[rows]
        is_unanswered = outcome.solved[places] & (state.margin == torch.inf)
        outcome.closest[places[rows]] = closest.masked_fill(is_unanswered, torch.inf)[rows]
        outcome.count.put(places[rows], select(problem.count, rows))

    if len(clean) == 0 or problem.threat.eps == 0:
        advance(len(clean))
        return outcome
    state = search.init(problem)
    # Where looking is costly, the best claims are held back and put to the referee only now and then.
    interval = 1 if reads_at_once(clean) or not verifier else _STEPS_BETWEEN_LOOKS
    claimed, held = torch.zeros_like(outcome.solved), clean.clone() if interval > 1 else clean
    for index in range(search.steps + 1):
        # A claim that the referee turned down is put to it again only once the margin has grown. Scores that are
        # not finite may be an overflow in low precision, so they set no record.
        claims = (state.margin > closest) & (state.margin >= 0)
        closest = torch.maximum(closest, state.margin.nan_to_num(-torch.inf, -torch.inf, -torch.inf))
        leaving, images, claimed = (
            early_stop(index, places, closest) if early_stop else None,
            state.images,
            claimed | claims,
        )
        if interval > 1:
            overwrite(held, images, claims)
        if verifier and (index % interval == 0 or index == search.steps or leaving is not None):
            if interval > 1:
                images = held.where(per_image(claimed), images)
            if len(rows := claimed.nonzero()[:, 0]):
                outcome.solved[places[rows]] = verifier(images[rows], problem.take(rows))
                leaving = outcome.solved[places] if leaving is None else leaving | outcome.solved[places]
                claimed = torch.zeros_like(claimed)
        if leaving is not None and leaving.any():
            record(leaving, images)
            advance(int(leaving.sum()) * (1 - index / search.steps))
            staying = (~leaving).nonzero()[:, 0]
            if len(staying) == 0:
                return outcome
            state, places, closest, claimed = select((state, places, closest, claimed), staying)
            held = held[staying] if interval > 1 else held
            problem = problem.take(staying)
        if index < search.steps:
            state = search.step(state, problem, index)
            advance(len(places) / search.steps)
    record(slice(None), search.result(state))
    return outcome
