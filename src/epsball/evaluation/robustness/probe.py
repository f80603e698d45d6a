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
_FIRST_LOOK = 125
_OPTIMISM = 3.0
_MASKED_SHARE = 0.05
"""On an honest model, Square adds about 1% to what the gradients found. Far more means that they are masked."""
_FEWEST_MASKED = 3


def probe_without_gradients(state: EvaluationState, threat: Threat, gaps: Tensor) -> None:
    """Runs Square on a sample of the survivors and, if it breaks any, on all of them."""
    square = parse_attack("square")
    exact = state.fast_model(threat, "fp32")
    survivors = state.survivors()
    sampled = survivors[state.shuffled(survivors, "probe")[:SAMPLE]]
    nearest = survivors[(gaps / state.clean.gaps[:, 0])[survivors].argsort(stable=True)[:_NEAREST]]
    flat = survivors[~state.had_gradient[survivors]]
    chosen = torch.cat([sampled, nearest, flat]).unique()

    probe = state.begin("Square probe", threat)
    state.attack(square, exact, chosen, early_stop=lambda pool: _when_hopeless(gaps[pool], square.search.steps))
    if probe.found:
        escalation = state.begin("Square on all survivors", threat)
        state.attack(square, exact)
        warn_if_black_box_won(state, probe.found + escalation.found)


def warn_if_black_box_won(state: EvaluationState, found: int) -> None:
    tried = found + int(state.robust.sum())
    state.is_weak_bound |= found >= max(_MASKED_SHARE * tried, _FEWEST_MASKED)
    if found > 0.002 * len(state.labels):  # AutoAttack's own threshold
        warn(
            f"Square, a black-box attack, broke {found} images that every white-box attack had missed. The model's "
            "gradients are misleading or masked, so its true robust accuracy may be lower still."
        )


def _when_hopeless(white_box_gaps: Tensor, steps: int) -> EarlyStop:
    """Gives up on an image where Square trails the gradients and is far too slow to close its gap.

    Square gains about as much in each doubling of its steps as in the one before, or less.
    """
    doublings_left = {steps >> left: left for left in range(1, 10) if steps >> left >= _FIRST_LOOK}
    earlier_gaps = torch.full_like(white_box_gaps, torch.inf)

    def hopeless(step: int, places: Tensor, margins: Tensor) -> Tensor | None:
        if step not in doublings_left:
            return None
        rows = places.cpu()
        gaps = -margins.cpu().to(earlier_gaps)
        is_within_reach = gaps <= _OPTIMISM * doublings_left[step] * (earlier_gaps[rows] - gaps)
        earlier_gaps[rows] = gaps
        return (~is_within_reach & (gaps > white_box_gaps[rows])).to(places.device)

    return hopeless
