"""The search of `auto`: ascent for transfer, which makes sure of the source on the way."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from epsball.attacks.driver import Outcome, Verifier, run
from epsball.attacks.objective import Objective
from epsball.attacks.problem import Problem
from epsball.attacks.searches.apgd import Apgd
from epsball.attacks.searches.ascent import Ascent, AscentState
from epsball.core.batch import overwrite
from epsball.runtime.progress import Advance, ignore

FEWEST_STEPS = 6
"""With fewer, there is no room for a second plan, and `auto` is plain mim."""


@dataclass(frozen=True)
class Auto(Ascent):
    """Random views help transfer, but would make a robust source look safer than it is.

    So halfway, every image that does not yet fool the source spends its other passes on APGD. An image that fooled it
    then, and no longer does at the end, goes back to that point.
    """

    steps: int = 38

    def steps_within(self, readings: int) -> int:
        checked = (readings - 2) // self.readings
        return checked if checked >= FEWEST_STEPS else min(readings // self.readings, FEWEST_STEPS - 1)

    def run(self, problem: Problem, verifier: Verifier, advance: Advance) -> Outcome:
        if self.steps < FEWEST_STEPS:
            return run(self, problem, advance=advance)
        search = _Checked(**vars(self), verifier=verifier)
        outcome = run(
            search, problem, None, lambda step, _, best: best < 0 if step == search.halfway else None, advance
        )
        rows = (outcome.closest < 0).nonzero()[:, 0]
        rest = replace(problem, objective=Objective(), count=outcome.count).take(rows)
        second = run(Apgd(self.steps - search.halfway), rest, verifier, None, ignore)
        outcome.images[rows], outcome.solved[rows] = second.images, second.solved
        outcome.count.put(rows, second.count)
        return outcome


@dataclass
class _CheckedState(AscentState):
    halfway: Tensor


@dataclass(frozen=True, kw_only=True)
class _Checked(Ascent):
    verifier: Verifier

    @property
    def halfway(self) -> int:
        return self.steps // 2

    def step(self, state: AscentState, problem: Problem, index: int) -> AscentState:
        moved = super().step(state, problem, index)
        if index + 1 == self.halfway:
            margin = torch.where(self._fooled(moved.images, problem), 1, moved.margin)
            return _CheckedState(moved.images, margin, moved.memories, moved.images)
        if not isinstance(state, _CheckedState):
            return moved
        if index + 1 == self.steps:
            overwrite(moved.images, state.halfway, ~self._fooled(moved.images, problem))
        return _CheckedState(**vars(moved), halfway=state.halfway)

    def _fooled(self, images: Tensor, problem: Problem) -> Tensor:
        problem.count.queries.add_(len(problem.fast_model.members))
        return self.verifier(images, problem)
