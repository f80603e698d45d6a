"""Searches that only training uses."""

import math
from dataclasses import dataclass

from epsball.attacks.problem import Problem
from epsball.attacks.searches.ascent import Ascent, AscentState
from epsball.core.threats import LEVELS, Threat


@dataclass(frozen=True)
class NoisyFgsm(Ascent):
    """N-FGSM (de Jorge et al., 2022): strong noise, one step, and no projection. It leaves the ball on purpose."""

    steps: int = 1
    noise: float = 2.0
    """In units of eps."""

    stays_in_ball = False

    def step_size_for(self, threat: Threat) -> float:
        return self.step_size or threat.eps / self.steps

    def init(self, problem: Problem) -> AscentState:
        noise = problem.threat.sample(problem.clean, problem.rng.at("start"))
        start = problem.clean.add(noise, alpha=self.noise).clamp_(0, 1)
        return AscentState(start, problem.unknown_margin(), ())

    def step(self, state: AscentState, problem: Problem, index: int) -> AscentState:
        direction = problem.threat.direction(self.gradient(state.images, problem, index))
        state.images.add_(direction, alpha=self.step_size_for(problem.threat)).clamp_(0, 1)
        return state


@dataclass(frozen=True)
class KurakinBim(Ascent):
    """Steps of one level, as many as min(eps + 4, 1.25 eps) with eps in levels (Kurakin et al., 2017)."""

    def suited_to(self, threat: Threat) -> Ascent:
        levels = threat.eps * LEVELS
        steps = math.floor(min(levels + 4, 1.25 * levels) + 1e-6)
        return Ascent(max(steps, 1), step_size=1 / LEVELS)
