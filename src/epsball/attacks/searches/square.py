"""The Square attack (Andriushchenko et al., 2020): random search that needs only the model's scores."""

import bisect
import math
from dataclasses import dataclass

from torch import Tensor

from epsball.attacks.driver import Search, SearchState
from epsball.attacks.problem import Problem
from epsball.core.batch import overwrite, put, reads_at_once, rows_where, select
from epsball.core.grammar import within
from epsball.core.threats import Norm, Threat

_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
"""The steps after which the square's area is halved."""


@dataclass
class SquareState(SearchState):
    loss: Tensor


@dataclass(frozen=True)
class Square(Search[SquareState]):
    """Each step proposes a change to one square of each image, and keeps it if the loss rises.

    The start and the proposals of Andriushchenko et al. (2020) differ by norm, so each threat has its own. On a CPU,
    a proposal that changes nothing is not sent to the model.
    """

    steps: int = 5000
    area: float = within("(0, 1]", 0.8)
    """The paper's p: the share of the image that the first squares cover."""

    needs = "scores"

    def fits(self, threat: Threat) -> bool:
        return threat.takes_small_steps or isinstance(threat, Norm)

    def steps_within(self, evaluations: int) -> int:
        return evaluations - 1

    def init(self, problem: Problem) -> SquareState:
        images = (problem.clean + problem.threat.square_start(problem.clean, problem.rng.at("start"))).clamp_(0, 1)
        value = problem.query(images, "first")
        return SquareState(images, value.margin, value.loss)

    def step(self, state: SquareState, problem: Problem, index: int) -> SquareState:
        height, width = problem.clean.shape[2:]
        side = round(math.sqrt(self.area * height * width / 2 ** bisect.bisect_left(_HALVINGS, index)))
        rows, images = problem.threat.square_proposal(
            state.images, problem.clean, side, problem.rng.at("square", index), may_skip=reads_at_once(state.images)
        )
        if len(images) == 0:
            return state
        value = problem.query(images, index, rows=rows)
        loss, margin = (state.loss, state.margin) if rows is None else select((state.loss, state.margin), rows)
        is_better = (value.loss > loss) | (value.margin > margin.clamp_min(0))
        proposed = SquareState(images, value.margin, value.loss)
        if rows is None:
            overwrite(state, proposed, is_better)
        elif len(kept := rows_where(is_better)):
            put(state, rows[kept], select(proposed, kept))
        return state
