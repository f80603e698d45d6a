"""The Jacobian saliency map attack (Papernot et al., 2016), which changes few values but by any amount."""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from epsball.attacks.driver import Search, SearchState
from epsball.attacks.problem import Problem
from epsball.core.threats import Threat


@dataclass
class JsmaState(SearchState):
    gradient: Tensor


@dataclass(frozen=True)
class Jsma(Search[JsmaState]):
    """Sends the two most salient untouched values to 0 or 1 at each step, or more where steps would run out.

    On softmax outputs the other classes lose exactly what one class gains, so the map over pairs of Papernot et al.
    (2016) is highest at the two steepest values. We weight each by how far it can move, and let it move either way.
    """

    steps: int = 200

    def fits(self, threat: Threat) -> bool:
        return threat.norm == "l0"

    def suited_to(self, threat: Threat) -> "Jsma":
        return replace(self, steps=min(self.steps, max(math.ceil(threat.eps / 2), 1)))

    def init(self, problem: Problem) -> JsmaState:
        value = problem.gradient(problem.clean, "first")
        return JsmaState(problem.clean, value.margin, value.gradient)

    def step(self, state: JsmaState, problem: Problem, index: int) -> JsmaState:
        images, gradient = state.images.flatten(1), state.gradient.flatten(1)
        budget = min(int(problem.threat.eps), images.shape[1])
        count = budget * (index + 1) // self.steps - budget * index // self.steps
        extreme = (gradient > 0).to(images.dtype)
        saliency = ((extreme - images) * gradient).masked_fill(images != problem.clean.flatten(1), -1)
        best, chosen = saliency.topk(count)
        values = extreme.gather(1, chosen).where(best > 0, images.gather(1, chosen))
        changed = images.scatter(1, chosen, values).view_as(problem.clean)
        value = problem.gradient(changed, index)
        return JsmaState(changed, value.margin, value.gradient)
