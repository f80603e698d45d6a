"""The gradient stages of the fast and the thorough suite."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from epsball.attacks.catalogue import parse_attack
from epsball.core.batch import rows_where
from epsball.core.threats import Threat
from epsball.evaluation.robustness.pairs import Pairs
from epsball.evaluation.robustness.state import EvaluationState
from epsball.models.fast.model import FastModel


@dataclass(frozen=True)
class Effort:
    safety: float
    """A gap is given up when it is this many times what has been seen to close."""
    close_call: float
    """The share of its clean gap below which a pair is always tried."""
    always_ranked: int
    most_passes: int
    """Of restarts, for the very closest pairs."""
    square_patience: int
    """The steps after which Square leaves an image on which it still trails the gradients."""


FAST = Effort(safety=2, close_call=0.03, always_ranked=2, most_passes=1600, square_patience=625)
THOROUGH = Effort(safety=4, close_call=0.4, always_ranked=9, most_passes=25_600, square_patience=5000)

SMOOTHED = "anneal(spread=3,width=0.35)"
_FIRST_ROUND = 200
"""Passes for each pair."""


def gradient_stages(state: EvaluationState, model: FastModel, threat: Threat, effort: Effort) -> Pairs:
    """Returns each image's smallest gap."""
    rivals, clean_gaps = state.rivals_for(model)
    nearest = clean_gaps[:, 0]
    untargeted = Pairs(state, None, torch.full((len(nearest), 1), torch.inf), nearest)

    state.begin("Smoothed CE, 10 steps", threat)
    untargeted.attack(parse_attack("anneal(steps=10,start=centre)+ce"), model, state.robust[:, None].nonzero())

    state.begin("Rank the targets", threat)
    targeted = Pairs(state, rivals, torch.full_like(clean_gaps, torch.inf), nearest)
    _rank_targets(targeted, model, clean_gaps, nearest - untargeted.gaps[:, 0], effort)

    sweep = partial(Pairs.sweep, safety=effort.safety, least=effort.close_call)
    state.begin("Smoothed margin", threat)
    reach = sweep(targeted, parse_attack(SMOOTHED), model)

    state.begin("APGD-T", threat)
    reach = max(reach, sweep(targeted, parse_attack("apgd-dlr"), model, expected=reach))

    state.begin("APGD-CE", threat)
    untargeted.gaps = torch.minimum(untargeted.gaps, targeted.gaps.amin(1, keepdim=True))
    sweep(untargeted, parse_attack("apgd"), model, expected=reach)

    state.begin("Restarts on close calls", threat)
    _restart(targeted, model, reach, effort)

    if model.dtype != state.classifier.dtype:
        state.begin("Close calls in fp32", threat)
        exact = state.fast_model(threat, "fp32")
        exact = exact if (exact.repair is None) == (model.repair is None) else exact.second_opinion or exact
        sweep(targeted, parse_attack("apgd+margin"), exact, expected=reach, best_only=True)

    untargeted.gaps = torch.minimum(untargeted.gaps, targeted.gaps.amin(1, keepdim=True))
    return untargeted


def _rank_targets(pairs: Pairs, model: FastModel, clean_gaps: Tensor, reach: Tensor, effort: Effort) -> None:
    """A short attack on each rival in turn. One beyond how far the image's logits have moved keeps an infinite gap."""
    attack = parse_attack("anneal(steps=5,start=centre)")
    for rank, gaps in enumerate(clean_gaps.T):
        is_within_reach = (gaps <= pairs.scale + effort.safety * reach.abs()) | (rank < effort.always_ranked)
        rows = rows_where(pairs.state.robust & is_within_reach)
        pairs.attack(attack, model, torch.stack([rows, torch.full_like(rows, rank)], 1))
        reach[rows] = torch.maximum(reach[rows], (gaps - pairs.gaps[:, rank])[rows])


def _restart(pairs: Pairs, model: FastModel, reach: float, effort: Effort) -> None:
    """Each round doubles the passes, for closer pairs only: half the gap earns four times as many.

    Short smoothed runs win on some models, and long plain ones on others. The last round's winner gets most.
    """
    attacks = [parse_attack(SMOOTHED), parse_attack("apgd+margin")]
    shares = [0.5, 0.5]
    passes = _FIRST_ROUND
    while passes <= effort.most_passes / 2:
        chosen = pairs.within(reach / (2 * math.sqrt(passes / _FIRST_ROUND))).nonzero()
        if len(chosen) == 0:
            return
        first, second = (
            pairs.attack(attack, model, chosen, restarts=math.ceil(share * passes / attack.search.steps))
            for attack, share in zip(attacks, shares, strict=True)
        )
        reach = max(reach, effort.safety * pairs.most_closed(chosen, torch.maximum(first, second)))
        # The second is measured against the gaps that the first has left.
        second_won = (second + first.clamp_min(0) > first).float().mean() > 0.5
        shares = [0.25, 0.75] if second_won else [0.75, 0.25]
        passes *= 2
