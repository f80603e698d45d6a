"""Steepest ascent with a fixed step: FGSM, BIM, PGD, MIM and their relatives."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from epsball.attacks.driver import Search, State
from epsball.attacks.problem import Problem
from epsball.attacks.rules import Position, Rule
from epsball.messages import require


@dataclass
class AscentState(State):
    memories: tuple[Any, ...]


@dataclass(frozen=True)
class Ascent(Search[AscentState]):
    steps: int = 10
    step_size: float | None = None
    """By default the steps add up to 2.5 eps, and none is shorter than eps / 8."""
    random_start: bool = False
    rules: tuple[Rule, ...] = ()

    stops_early: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.step_size is None or self.step_size > 0, f"The step size must be above 0, not {self.step_size}.")

    def stride(self, eps: float) -> float:
        return self.step_size or eps * max(2.5 / self.steps, 1 / 8)

    def init(self, problem: Problem) -> AscentState:
        images = problem.clean
        if self.random_start:
            images = problem.project(images + problem.threat.sample(images, problem.rng.at("start")))
        return AscentState(images, problem.unknown_margin(), tuple(rule.init(problem.clean) for rule in self.rules))

    def step(self, state: AscentState, problem: Problem, index: int) -> AscentState:
        gradient = self.slope(state.images, problem, index)
        memories = []
        for rule, memory in zip(self.rules, state.memories, strict=True):
            gradient, memory = rule.update(gradient, memory, Position(problem, state.images, index))
            memories.append(memory)
        moved = state.images.add(problem.threat.direction(gradient), alpha=self.stride(problem.threat.eps))
        return AscentState(problem.project(moved), state.margin, tuple(memories))

    def slope(self, images: Tensor, problem: Problem, index: int) -> Tensor:
        return problem.gradient(images, index).gradient
