"""Searches, and the one loop that runs them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from epsball.attacks.objective import Fittable
from epsball.attacks.problem import Problem, QueryCount
from epsball.core.batch import overwrite, per_image, put, reads_at_once, rows_where, select
from epsball.core.threats import THREATS, Threat
from epsball.models.capabilities import Access
from epsball.models.fast.model import FastModel
from epsball.runtime.messages import EpsballError, require
from epsball.runtime.progress import Advance, ignore

if TYPE_CHECKING:
    from epsball.attacks.attack import Attack

_STEPS_BETWEEN_CHECKS = 8
"""On a GPU, where asking which images are solved means waiting for the device."""

Verifier = Callable[[Tensor, Problem], Tensor]
"""Says which images really fool the unmodified model."""

EarlyStop = Callable[[int, Tensor, Tensor], Tensor | None]
"""Given the step, the running images' places in the pool and their best margins, says which ones to give up."""


def unchecked(images: Tensor, problem: Problem) -> Tensor:
    """A verifier that takes the search's word, and does not ask the model."""
    return images.new_ones(len(images), dtype=torch.bool)


@dataclass(frozen=True)
class Outcome:
    images: Tensor
    solved: Tensor
    """The verifier confirmed these images."""
    closest: Tensor
    """The best margin seen on the way. It is infinite where a solved image has no finite scores."""
    count: QueryCount

    @classmethod
    def unchanged(cls, problem: Problem) -> "Outcome":
        """The clean images, none of them solved."""
        places = torch.arange(len(problem.clean), device=problem.clean.device)
        return cls(problem.clean.clone(), places < 0, problem.unknown_margin(), select(problem.count, places))


@dataclass
class SearchState:
    """A search's progress. Every tensor, here and in subclasses, has one row per image."""

    images: Tensor
    """The latest point inside the ball."""
    margin: Tensor
    """The fast model's margin there: positive if it is fooled, and minus infinity if that is not known."""


@dataclass(frozen=True)
class Search[S: SearchState](Fittable, ABC):
    """A way of moving through the ball. Write `init` and `step`; the other hooks have defaults."""

    steps: int

    needs: ClassVar[Access] = "gradients"
    """What it reads from the model. Given only labels, a search that wants scores still runs, blindly."""
    stops_early: ClassVar[bool] = True
    """Whether a white-box run may leave an image at the first point that fools the model."""
    minimises_distance: ClassVar[bool] = False
    """Whether its answers lie only just past the decision boundary."""
    stays_in_ball: ClassVar[bool] = True
    """Unless this is False, an answer outside the budget is an error."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.steps >= 1, f"An attack needs at least 1 step, not {self.steps}.")

    @abstractmethod
    def init(self, problem: Problem) -> S: ...

    @abstractmethod
    def step(self, state: S, problem: Problem, index: int) -> S:
        """The next state. It may reuse the old one's tensors."""

    def result(self, state: S) -> Tensor:
        """The answer for images that were not left early."""
        return state.images

    @property
    def needs_gradients(self) -> bool:
        return self.needs == "gradients"

    @property
    def needs_exact_scores(self) -> bool:
        """Whether it compares losses that differ by less than bf16's noise."""
        return self.minimises_distance or not self.needs_gradients

    def fits(self, threat: Threat) -> bool:
        return threat.takes_small_steps

    @property
    def norms(self) -> tuple[str, ...]:
        """Those of epsball's own threats that it fits."""
        return tuple(name for name, kind in THREATS.items() if self.fits(kind(1)))

    def falls_short(self, threat: Threat) -> bool:
        """Whether its steps are known to add up to less than eps."""
        return False

    def steps_within(self, evaluations: int) -> int:
        """The most steps that evaluate the objective no more often than this."""
        raise EpsballError(f"{type(self).__name__.lower()} has no fixed cost per step. Limit its steps, not passes.")

    def settled(self, attack: "Attack", fast_model: FastModel, threat: Threat) -> "Attack":
        """The attack, of which this is the search, as it runs on this source."""
        return attack.within_passes(fast_model)

    def suited_to(self, threat: Threat) -> "Search[S]":
        """The search as it is run, for one whose number of steps depends on the budget."""
        return self

    def run(
        self, problem: Problem, verifier: Verifier, white_box: bool, early_stop: EarlyStop | None, advance: Advance
    ) -> Outcome:
        """One attempt on a pool. A search that has several phases overrides this."""
        return run(self, problem, verifier if white_box and self.stops_early else None, early_stop, advance)


def run(
    search: Search[Any],
    problem: Problem,
    verifier: Verifier | None = None,
    early_stop: EarlyStop | None = None,
    advance: Advance = ignore,
) -> Outcome:
    """Runs a search. Images that are solved or given up leave the pool, which keeps the model's batches full."""
    outcome = Outcome.unchanged(problem)
    if problem.is_trivial:
        advance(len(problem.clean))
        return outcome
    state = search.init(problem)
    interval = 1 if reads_at_once(problem.clean) or not verifier else _STEPS_BETWEEN_CHECKS
    running = _Running.of(problem, holds_claims=interval > 1)
    for index in range(search.steps + 1):
        running.follow(state)
        leaving = early_stop(index, running.places, running.closest) if early_stop else None
        is_time_to_check = index % interval == 0 or index == search.steps or leaving is not None
        if verifier and is_time_to_check and running.claimed.any():
            running.verify(verifier, state, problem)
            leaving = running.solved if leaving is None else leaving | running.solved

        if leaving is not None and leaving.any():
            rows = rows_where(leaving)
            put(outcome, running.places[rows], select(running.outcome(running.candidates(state), state, problem), rows))
            advance(len(rows) * (1 - index / search.steps))
            staying = rows_where(~leaving)
            if len(staying) == 0:
                return outcome
            state, running = select((state, running), staying)
            problem = problem.take(staying)

        if index < search.steps:
            state = search.step(state, replace(problem, progress=(index + 1) / search.steps), index)
            advance(len(running.places) / search.steps)
    put(outcome, running.places, running.outcome(search.result(state), state, problem))
    return outcome


@dataclass
class _Running:
    """The driver's record of the images that are still in the pool."""

    places: Tensor
    """Their rows in the pool as it began."""
    closest: Tensor
    claimed: Tensor
    """The search has reported a success, which has not been verified yet."""
    solved: Tensor
    held: Tensor | None
    """The claimed images, where they have to wait for the verifier while the search moves on."""

    @classmethod
    def of(cls, problem: Problem, holds_claims: bool) -> "_Running":
        places = torch.arange(len(problem.clean), device=problem.clean.device)
        held = problem.clean.clone() if holds_claims else None
        return cls(places, problem.unknown_margin(), claimed=places < 0, solved=places < 0, held=held)

    def follow(self, state: SearchState) -> None:
        # After a claim is turned down, the next needs a larger margin.
        claims = (state.margin > self.closest) & (state.margin >= 0)
        self.claimed |= claims
        if self.held is not None:
            overwrite(self.held, state.images, claims)
        # Scores that are not finite may be an overflow in low precision, so they set no record.
        self.closest = torch.maximum(self.closest, state.margin.nan_to_num(-torch.inf, -torch.inf, -torch.inf))

    def candidates(self, state: SearchState) -> Tensor:
        if self.held is None:
            return state.images
        return self.held.where(per_image(self.claimed | self.solved), state.images)

    def verify(self, verifier: Verifier, state: SearchState, problem: Problem) -> None:
        rows = rows_where(self.claimed)
        self.solved[rows] = verifier(self.candidates(state)[rows], problem.take(rows))
        self.claimed.zero_()

    def outcome(self, images: Tensor, state: SearchState, problem: Problem) -> Outcome:
        is_unanswered = self.solved & (state.margin == torch.inf)
        return Outcome(images, self.solved, self.closest.masked_fill(is_unanswered, torch.inf), problem.count)
