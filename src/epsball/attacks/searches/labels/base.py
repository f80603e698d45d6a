"""What the label-only searches share.

Each image's search is a generator, which yields images and is sent whether they fool the model. So it reads like its
paper, and the questions of all the images in a pool still go to the model together.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import ClassVar

import torch
from torch import Tensor

from epsball.attacks.attacker import fools
from epsball.attacks.driver import EarlyStop, Outcome, Verifier, unchecked
from epsball.attacks.problem import Problem
from epsball.attacks.searches.labels.priors import transfer_directions
from epsball.attacks.searches.minimising.base import InPhases, norm_of
from epsball.core.batch import select
from epsball.core.threats import Norm
from epsball.models.capabilities import Access
from epsball.runtime.progress import Advance

type Asking[T] = Generator[Tensor, Tensor, T]

_OTHER_IMAGES = 4
_SAFELY_INSIDE = 0.9
"""A share of the budget that leaves room for rounding to 8 bits."""


class _Finished(Exception):
    """The image has used its queries, or needs no more."""


@dataclass
class Seeker:
    """One image's search, on the CPU. Images and changes have a first axis, also when there is one of them."""

    clean: Tensor
    norm: Norm
    queries_left: int
    enough: float
    """A distance at which to stop."""
    random: torch.Generator
    change: Tensor = field(init=False)
    """The smallest that has fooled the model."""
    distance: float = math.inf

    def __post_init__(self) -> None:
        self.change = torch.zeros_like(self.clean)

    def ask(self, changes: Tensor) -> Asking[Tensor]:
        """Whether each fools the model."""
        if self.queries_left < len(changes) or self.distance <= self.enough:
            raise _Finished
        self.queries_left -= len(changes)
        images = (self.clean + changes).clamp_(0, 1)
        is_fooled = yield images
        if is_fooled.any():
            distance, row = self.norm.distance(images, self.clean).where(is_fooled, math.inf).min(0)
            if distance < self.distance:
                self.distance, self.change = float(distance), images[row, None] - self.clean
        return is_fooled

    def fools(self, change: Tensor) -> Asking[bool]:
        return bool((yield from self.ask(change)))

    def shrink(self, change: Tensor, tolerance: float, first_cut: float = 0.5) -> Asking[None]:
        """Finds the least multiple of a change that fools the model: by ever deeper cuts, and then by bisection."""
        high, cut = 1.0, first_cut
        while (yield from self.fools((low := high * (1 - cut)) * change)):
            high, cut = low, min(2 * cut, 0.5)
        while high - low > tolerance * high:
            middle = (low + high) / 2
            low, high = (low, middle) if (yield from self.fools(middle * change)) else (middle, high)

    def start(self, directions: Tensor, others: Tensor, tolerance: float, first_radius: float) -> Asking[None]:
        """Reaches the boundary: along the first of the directions that leads there, or towards another image.

        `first_radius` is a share of the largest distance that there is.
        """
        units = directions / self.norm.length(directions).clamp_min(1e-20).view(-1, 1, 1, 1)
        largest = self.norm.unbounded(self.clean).eps
        radius = first_radius * largest
        while radius < largest:
            for change in (radius * units).split(1):
                if (yield from self.fools(change)):
                    return (yield from self.shrink(change, tolerance))
            radius *= 3
        for change in (others - self.clean).split(1) if len(others) else ():
            if (yield from self.fools(change)):
                return (yield from self.shrink(change, tolerance))

    def noise(self, count: int, *shape: int) -> Tensor:
        return torch.randn(count, *shape, generator=self.random, dtype=self.clean.dtype)


@dataclass(frozen=True)
class LabelSearch(InPhases, ABC):
    """`steps` is the number of queries for each image. With a helper model, its transfer attack leads the way."""

    steps: int = 2000

    needs: ClassVar[Access] = "labels"

    @abstractmethod
    def search(self, seeker: Seeker, priors: Tensor, others: Tensor) -> Asking[None]:
        """It may go on for ever. `priors` are the helper's changes, and `others` images that may fool the model."""

    def steps_within(self, evaluations: int) -> int:
        return evaluations

    def run(
        self, problem: Problem, verifier: Verifier, white_box: bool, early_stop: EarlyStop | None, advance: Advance
    ) -> Outcome:
        """The model itself has answered every question, so nothing is left to confirm."""
        return super().run(problem, unchecked, white_box, None, advance)

    def minimise(self, problem: Problem, advance: Advance) -> Outcome:
        clean, norm = problem.clean.cpu(), norm_of(problem)
        enough = _SAFELY_INSIDE * norm.eps if self.within_budget else 0
        seeds = problem.rng.at("labels").integers(2**62).tolist()
        seekers = [
            Seeker(image[None], norm, self.steps, enough, torch.Generator().manual_seed(seed))
            for image, seed in zip(clean, seeds, strict=True)
        ]
        searches = {
            row: self._guarded(seeker, priors, clean[_other_rows(problem, row)])
            for row, (seeker, priors) in enumerate(zip(seekers, transfer_directions(problem).cpu(), strict=True))
        }
        for asked in _answer(searches, problem):
            advance(asked / self.steps)
        advance(sum(seeker.queries_left for seeker in seekers) / self.steps)
        images = torch.cat([(seeker.clean + seeker.change).clamp_(0, 1) for seeker in seekers]).to(problem.clean)
        distances = images.new_tensor([seeker.distance for seeker in seekers])
        return replace(Outcome.unchanged(problem), images=images, closest=-distances)

    def _guarded(self, seeker: Seeker, priors: Tensor, others: Tensor) -> Asking[None]:
        with suppress(_Finished):
            if not (yield from seeker.fools(seeker.change)):
                yield from self.search(seeker, priors, others)


def _other_rows(problem: Problem, row: int) -> Tensor:
    """Images of the pool whose labels would count as a success for this one."""
    goal = problem.goal
    is_success = select(goal, slice(row, row + 1)).is_reached_by(goal.labels)
    return is_success.nonzero()[:_OTHER_IMAGES, 0].cpu()


def _answer(searches: dict[int, Asking[None]], problem: Problem) -> Iterator[int]:
    """Asks the model until every search has ended. After each round, it yields how many questions that had."""
    classifier = problem.fast_model.classifier
    answers: dict[int, Tensor | None] = dict.fromkeys(searches)
    while True:
        questions = {}
        for row, answer in answers.items():
            with suppress(StopIteration):
                questions[row] = next(searches[row]) if answer is None else searches[row].send(answer)
        if not questions:
            return
        counts = [len(images) for images in questions.values()]
        rows = torch.tensor([*questions]).repeat_interleave(torch.tensor(counts)).to(problem.clean.device)
        scores = classifier.verdict(classifier.place(torch.cat([*questions.values()])))
        problem.count.queries.index_add_(0, rows, torch.ones_like(rows))
        answers = dict(zip(questions, fools(scores, select(problem.goal, rows)).cpu().split(counts), strict=True))
        yield len(rows)
