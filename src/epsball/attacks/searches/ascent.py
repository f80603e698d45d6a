"""Steepest ascent with a fixed step: FGSM, BIM, PGD, MIM and their relatives."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from epsball.attacks.driver import Search, SearchState
from epsball.attacks.problem import Problem
from epsball.attacks.rules import Position, Rule
from epsball.core.grammar import within
from epsball.core.threats import Threat


@dataclass
class AscentState(SearchState):
    memories: tuple[Any, ...]


@dataclass(frozen=True)
class Ascent(Search[AscentState]):
    """Steps of one length along the gradient, as its rules have shaped it.

    One step is FGSM (Goodfellow et al., 2015), several are BIM (Kurakin et al., 2017), and a random start makes PGD
    (Madry et al., 2018). The default step is ours: `share=0.1` gives that of the papers on transfer.
    """

    steps: int = 10
    step_size: float | None = within("(0, inf)", None)
    """By default the steps add up to 2.5 eps, and none is shorter than eps / 8."""
    random_start: bool = False
    rules: tuple[Rule, ...] = ()
    share: float | None = within("(0, inf)", None, kw_only=True)
    """The step as a share of eps, where no `step_size` is given."""

    stops_early: ClassVar[bool] = False

    @property
    def evaluations_per_step(self) -> int:
        """How often a step evaluates the objective."""
        return 1 + sum(rule.extra_gradients for rule in self.rules)

    def steps_within(self, evaluations: int) -> int:
        return evaluations // self.evaluations_per_step

    def step_size_for(self, threat: Threat) -> float:
        return self.step_size or threat.eps * (self.share or max(2.5 / self.steps, 1 / 8))

    def falls_short(self, threat: Threat) -> bool:
        return self.step_size_for(threat) * self.steps < threat.eps * (1 - 1e-6)

    def init(self, problem: Problem) -> AscentState:
        images = problem.clean
        if self.random_start:
            images = problem.project(images + problem.threat.sample(images, problem.rng.at("start")))
        return AscentState(images, problem.unknown_margin(), tuple(rule.init(problem.clean) for rule in self.rules))

    def step(self, state: AscentState, problem: Problem, index: int) -> AscentState:
        step_size = self.step_size_for(problem.threat)
        # Rules nest: the last one is the first to move the probe, and the last to see the gradient.
        probe = state.images
        positions: list[Position] = []
        for rule, memory in zip(reversed(self.rules), reversed(state.memories), strict=True):
            positions.insert(0, Position(problem, probe, index, step_size * problem.threat.per_value(probe)))
            probe = rule.probe(memory, positions[0])

        gradient = self.gradient(probe, problem, index)
        memories = list(state.memories)
        for place, rule in enumerate(self.rules):
            gradient, memories[place] = rule.update(gradient, memories[place], positions[place])

        moved = state.images.add(problem.threat.direction(gradient), alpha=step_size)
        return AscentState(problem.project(moved), state.margin, tuple(memories))

    def gradient(self, images: Tensor, problem: Problem, index: int) -> Tensor:
        return problem.gradient(images, index).gradient
