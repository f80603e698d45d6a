"""Steepest ascent with a fixed step: FGSM, BIM, PGD, MIM and their relatives."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor

from epsball.attacks.driver import Search, SearchState
from epsball.attacks.problem import Problem
from epsball.attacks.rules import Position, Rule
from epsball.runtime.messages import require


@dataclass
class AscentState(SearchState):
    memories: tuple[Any, ...]


@dataclass(frozen=True)
class Ascent(Search[AscentState]):
    """Steps of one length along the gradient, as its rules have shaped it."""

    steps: int = 10
    step_size: float | None = None
    """By default the steps add up to 2.5 eps, and none is shorter than eps / 8."""
    random_start: bool = False
    rules: tuple[Rule, ...] = ()
    share: float | None = field(default=None, kw_only=True)
    """The step as a share of eps, where no `step_size` is given."""

    stops_early: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.step_size is None or self.step_size > 0, f"The step size must be above 0, not {self.step_size}.")
        require(self.share is None or self.share > 0, f"The step's share of eps must be above 0, not {self.share}.")

    @property
    def readings(self) -> int:
        """How often a step reads the objective."""
        return 1 + sum(rule.readings for rule in self.rules)

    def steps_within(self, readings: int) -> int:
        return readings // self.readings

    def stride(self, eps: float) -> float:
        return self.step_size or eps * (self.share or max(2.5 / self.steps, 1 / 8))

    def init(self, problem: Problem) -> AscentState:
        images = problem.clean
        if self.random_start:
            images = problem.project(images + problem.threat.sample(images, problem.rng.at("start")))
        return AscentState(images, problem.unknown_margin(), tuple(rule.init(problem.clean) for rule in self.rules))

    def step(self, state: AscentState, problem: Problem, index: int) -> AscentState:
        stride, images, positions = self.stride(problem.threat.eps), state.images, list[Position]()
        reach = stride * problem.threat.per_value(images[0].numel())
        for rule, memory in zip(reversed(self.rules), reversed(state.memories), strict=True):
            positions.insert(0, Position(problem, images, index, reach))
            images = rule.probe(memory, positions[0])
        gradient, memories = self.slope(images, problem, index), []
        for rule, memory, position in zip(self.rules, state.memories, positions, strict=True):
            gradient, memory = rule.update(gradient, memory, position)
            memories.append(memory)
        moved = state.images.add(problem.threat.direction(gradient), alpha=stride)
        return AscentState(problem.project(moved), state.margin, tuple(memories))

    def slope(self, images: Tensor, problem: Problem, index: int) -> Tensor:
        return problem.gradient(images, index).gradient
