"""The fast suite's check that gradients have told the truth."""

import math
from functools import partial

import torch
from torch import Tensor

from epsball.attacks.catalogue import parse_attack
from epsball.attacks.driver import EarlyStop
from epsball.core.batch import rows_where
from epsball.core.threats import Threat
from epsball.evaluation.robustness.stages import Effort
from epsball.evaluation.robustness.state import EvaluationState
from epsball.runtime.messages import note, warn

SAMPLE = math.ceil(math.log(0.05) / math.log(0.96))
"""74: if Square would break 4% of the survivors, a sample this large holds one of them 19 times in 20."""

_NEAREST = 16
_FIRST_LOOK = 125
_OPTIMISM = 1.5
_MASKED_SHARE = 0.05
"""On an honest model, Square adds about 1% to what the gradients found. Far more means that they are masked."""
_FEWEST_MASKED = 3


def probe_without_gradients(
    state: EvaluationState, threat: Threat, gaps: Tensor, shares: Tensor, effort: Effort
) -> None:
    """Runs Square on a sample of the survivors and, if it breaks any, on all that are up to twice as far from it.

    `gaps` are what the gradients have left of each margin, and `shares` rank the images by how close they came.
    """
    if state.classifier.capabilities.random:
        note("Square is left out, since on a random model it keeps whichever square drew the luckiest noise.")
        return
    square = parse_attack("square")
    exact = state.fast_model(threat, "fp32")

    def break_some(positions: Tensor) -> Tensor:
        """Returns the shares that the gradients had left of those that it broke."""
        stop = partial(_when_hopeless, steps=square.search.steps, patience=effort.square_patience)
        state.attack(square, exact, positions, early_stop=lambda pool: stop(gaps[pool]))
        return shares[positions[~state.robust[positions]]]

    survivors = state.survivors()
    sampled = survivors[state.shuffled(survivors, "probe")[:SAMPLE]]
    nearest = survivors[shares[survivors].argsort(stable=True)[:_NEAREST]]
    flat = survivors[~state.had_gradient[survivors]]
    tried = torch.cat([sampled, nearest, flat]).unique()

    state.begin("Square probe", threat)
    broken = break_some(tried)
    if len(broken):
        state.begin("Square on more survivors", threat)
    is_waiting = state.robust.index_fill(0, tried, False)
    while len(broken) and len(more := rows_where(is_waiting & (shares <= effort.safety * broken.max()))):
        is_waiting[more] = False
        broken = torch.cat([broken, break_some(more)])
    warn_if_black_box_won(state, len(broken))


def warn_if_black_box_won(state: EvaluationState, found: int) -> None:
    tried = found + int(state.robust.sum())
    state.is_weak_bound |= found >= max(_MASKED_SHARE * tried, _FEWEST_MASKED)
    if found > 0.002 * len(state.labels):  # AutoAttack's own threshold
        warn(
            f"Square, a black-box attack, broke {found} images that every white-box attack had missed. The model's "
            "gradients are misleading or masked, so its true robust accuracy may be lower still."
        )


def _when_hopeless(white_box_gaps: Tensor, steps: int, patience: int) -> EarlyStop:
    """Gives up on an image where Square trails the gradients, if it is too slow to close its gap or out of `patience`.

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
        return ((~is_within_reach | (step >= patience)) & (gaps > white_box_gaps[rows])).to(places.device)

    return hopeless
