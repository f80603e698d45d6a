"""The search of `auto`: ascent for transfer, which makes sure of the source on the way."""

from dataclasses import dataclass, replace

from torch import Tensor

from epsball.attacks.attack import Attack
from epsball.attacks.driver import EarlyStop, Outcome, Verifier, run
from epsball.attacks.objective import Objective
from epsball.attacks.problem import Problem
from epsball.attacks.searches.apgd import Apgd
from epsball.attacks.searches.ascent import Ascent, AscentState
from epsball.attacks.searches.compositions import PLAIN_MIM, composition_for
from epsball.core.batch import put, rows_where, select
from epsball.core.threats import Threat
from epsball.models.fast.model import FastModel
from epsball.runtime.messages import note
from epsball.runtime.progress import Advance

_FEWEST_STEPS = 6
"""With fewer, there is no room for APGD, and `auto` is plain mim."""
_CHECKS = 2


@dataclass(frozen=True)
class Auto(Ascent):
    """Our own: the best composition for the source's family, with APGD for the images that it fails on.

    Random views help transfer, but would make a robust source look safer than it is. So halfway, every image that
    does not yet fool the source spends its other passes on APGD. An image that fooled it then, and no longer does at
    the end, goes back to that point.
    """

    steps: int = 38

    def steps_within(self, evaluations: int) -> int:
        steps = super().steps_within(evaluations - _CHECKS)
        return steps if steps >= _FEWEST_STEPS else min(super().steps_within(evaluations), _FEWEST_STEPS - 1)

    def settled(self, attack: Attack, fast_model: FastModel, threat: Threat) -> Attack:
        composition = composition_for(fast_model, threat)
        composed = composition.joined_by(attack, self, fast_model).within_passes(fast_model)
        if composed.search.steps < _FEWEST_STEPS:
            composition = PLAIN_MIM
            base, plus, modifiers = attack.name.partition("+")
            renamed = replace(attack, name=f"{base} (ran as mim){plus}{modifiers}")
            composed = composition.joined_by(renamed, self, fast_model).within_passes(fast_model)
        note(f"On {fast_model.name}, auto is {composition}, wherever those parts fit.")
        return composed

    def run(
        self, problem: Problem, verifier: Verifier, white_box: bool, early_stop: EarlyStop | None, advance: Advance
    ) -> Outcome:
        if self.steps < _FEWEST_STEPS or problem.is_trivial:
            return run(self, problem, advance=advance)
        halfway = self.steps // 2

        def ascend(state: AscentState, part: Problem, indices: range) -> tuple[AscentState, Tensor]:
            """The state after these steps, and whether it fools the source."""
            for index in indices:
                state = self.step(state, replace(part, progress=(index + 1) / self.steps), index)
                advance(len(part.clean) / self.steps)
            part.count.queries.add_(len(part.fast_model.members))
            return state, verifier(state.images, part)

        state, fooled = ascend(self.init(problem), problem, range(halfway))
        outcome = replace(Outcome.unchanged(problem), images=state.images)
        outcome.closest.masked_fill_(fooled, 1)

        if len(rows := rows_where(fooled)):
            part = problem.take(rows)
            state, still_fooled = ascend(select(state, rows), part, range(halfway, self.steps))
            outcome.images[rows[still_fooled]] = state.images[still_fooled]
            put(outcome.count, rows, part.count)

        rows = rows_where(~fooled)
        part = replace(problem, objective=Objective()).take(rows)
        apgd = Apgd(self.steps - halfway)
        second = run(apgd, part, verifier, advance=lambda amount: advance(amount * apgd.steps / self.steps))
        put(outcome, rows, replace(second, closest=outcome.closest[rows]))
        return outcome
