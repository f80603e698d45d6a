"""DeepFool (Moosavi-Dezfooli et al., 2016), which steps to the nearest linearised boundary until it has crossed one."""

from dataclasses import dataclass, replace

import torch

from epsball.attacks.driver import Outcome, run
from epsball.attacks.problem import Problem
from epsball.attacks.searches.minimising.base import Minimising, Nearest, clean_scores, norm_of
from epsball.core.batch import overwrite
from epsball.core.grammar import within
from epsball.core.losses import Goal, rivals
from epsball.core.threats import Norm, Threat
from epsball.runtime.messages import EpsballError
from epsball.runtime.progress import Advance


@dataclass
class DeepFoolState(Nearest):
    rivals: torch.Tensor


@dataclass(frozen=True)
class DeepFool(Minimising[DeepFoolState]):
    """Takes the shortest step to the boundary with any of the likeliest classes, as if the model were linear.

    Unlike in Moosavi-Dezfooli et al. (2016), each step is the shortest that stays inside [0, 1].
    """

    steps: int = 50
    classes: int = within("[1, inf)", 9)
    overshoot: float = within("[0, inf)", 0.02)

    def fits(self, threat: Threat) -> bool:
        return isinstance(threat, Norm) and not threat.is_count

    def steps_within(self, evaluations: int) -> int:
        raise EpsballError("deepfool has no fixed cost per step. Limit its steps, not passes.")

    def minimise(self, problem: Problem, advance: Advance) -> Outcome:
        return run(self, problem, None, lambda step, places, closest: closest.isfinite(), advance)

    def init(self, problem: Problem) -> DeepFoolState:
        scores = clean_scores(problem)
        start = Nearest.at(problem.clean, problem, scores)
        return DeepFoolState(**vars(start), rivals=rivals(scores, problem.goal.labels, self.classes))

    def step(self, state: DeepFoolState, problem: Problem, index: int) -> DeepFoolState:
        norm, goal = norm_of(problem), problem.goal
        is_aimed = goal.targets is not None
        goals = [goal] if is_aimed else [Goal(goal.labels, rival, any_class=True) for rival in state.rivals.T]
        shortest, least = torch.zeros_like(state.point), -problem.unknown_margin()
        for rank, one in enumerate(goals):
            value, _ = state.visit(replace(problem, goal=one), index, rank)
            step = norm.shortest_step(state.point, value.gradient, (2 * state.least_margin - value.loss).clamp_min(0))
            length = norm.length(step)
            is_shorter = (length > 0) & (length < least)
            overwrite((shortest, least), (step, length), is_shorter)
        state.point = state.point.add(shortest, alpha=1 + self.overshoot).clamp_(0, 1)
        return state
