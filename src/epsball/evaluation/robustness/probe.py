"""The fast suite's check that gradients have told the truth."""

import math

import torch
from torch import Tensor

from epsball.attacks.catalogue import parse_attack
from epsball.attacks.driver import EarlyStop
from epsball.core.threats import Threat
from epsball.evaluation.robustness.state import EvaluationState
from epsball.runtime.messages import warn

SAMPLE = math.ceil(math.log(0.05) / math.log(0.96))
"""74: if Square would break 4% of the survivors, a sample this large holds one of them 19 times in 20."""

_NEAREST = 16
_MASKED_SHARE, _FEWEST_MASKED = 0.05, 3
"""On an honest model, Square adds about 1% to what the gradients found. Far more means that they are masked."""
_FIRST_LOOK, _OPTIMISM = 125, 3.0


def without_gradients(state: EvaluationState, threat: Threat, gaps: Tensor) -> None:
    """Runs Square on a sample of the survivors and, if it breaks any, on all of them."""
    if state.classifier.capabilities.random:  # Square would keep whichever square drew the luckiest noise
        return
    square, survivors = parse_attack("square"), state.survivors()
    sampled = survivors[state.shuffled(survivors, "probe")[:SAMPLE]]
    nearest = survivors[(gaps / state.gaps[:, 0])[survivors].argsort(stable=True)[:_NEAREST]]
    chosen = torch.cat([sampled, nearest, survivors[~state.had_gradient[survivors]]]).unique()
    stage = state.begin("Square probe", threat)
    state.attack(square, state.exact, chosen, early_stop=lambda pool: _early_stop(gaps[pool], square.search.steps))
    if stage.found:
        escalation = state.begin("Square on all survivors", threat)
        state.attack(square, state.exact, state.survivors())
        warn_if_black_box_won(state, stage.found + escalation.found)


def warn_if_black_box_won(state: EvaluationState, found: int) -> None:
    tried = found + int(state.standing.sum())
    state.is_weak_bound |= found >= max(_MASKED_SHARE * tried, _FEWEST_MASKED)
    if found > 0.002 * len(state.samples):  # AutoAttack's own threshold
        warn(
            f"Square, a black-box attack, broke {found} images that every white-box attack had missed. The model's "
            "gradients are misleading or masked, so its true robust accuracy may be lower still."
        )


def _early_stop(white_box_gaps: Tensor, steps: int) -> EarlyStop:
    """Gives up on an image where Square trails the gradients and is far too slow to close its gap.

    Square gains about as much in each doubling of its steps as in the one before, or less.
    """
    looks = {steps // 2**doublings: doublings for doublings in range(1, 10) if steps // 2**doublings >= _FIRST_LOOK}
    earlier = torch.full_like(white_box_gaps, torch.inf)

    def hopeless(index: int, places: Tensor, closest: Tensor) -> Tensor | None:
        if index not in looks:
            return None
        at, gaps = places.cpu(), -closest.cpu().float()
        within_reach = gaps <= _OPTIMISM * looks[index] * (earlier[at] - gaps)
        earlier[at] = gaps
        return (~within_reach & (gaps > white_box_gaps[at])).to(places.device)

    return hopeless
