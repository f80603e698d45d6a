"""The gradient stages of the fast suite, which spend passes only where they can change the answer.

The unit of work is a pair of an image and a rival class. Its gap is how far the rival's logit is below the label's
at the best point so far. How much of a gap an attack can close differs widely between models, so it is measured on
the model at hand: a stage works from the smallest gaps upwards, and stops well beyond the most that it has achieved.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from epsball.attacks.attack import Attack
from epsball.attacks.catalogue import parse_attack
from epsball.core.batch import rows_where
from epsball.core.threats import Threat
from epsball.evaluation.robustness.state import EvaluationState
from epsball.models.fast.model import FastModel

_SAFETY = 2.0
"""A gap is given up when it is this many times what has been seen to close."""
_CLOSE_CALL = 0.03
"""The share of its clean gap below which a pair is always tried."""
_ALWAYS_RANKED = 2
_FIRST_WAVE = 48
_CONTROLS = 16
_MOST_RESTARTS = 10
_FRUITLESS_RESTARTS = 2


def gradient_stages(state: EvaluationState, model: FastModel, threat: Threat) -> Tensor:
    """Returns the smallest gap that is left for each image."""
    state.begin("APGD-CE, 10 steps", threat)
    survivors = state.survivors()
    untargeted_gaps = torch.full((len(state.labels),), torch.inf)
    untargeted_gaps[survivors] = -state.attack(parse_attack("apgd(steps=10)"), model, survivors)

    state.begin("Rank the targets", threat)
    targeted = _Pairs(state, state.clean.rivals, _rank_targets(state, model, untargeted_gaps))

    state.begin("APGD-T", threat)
    targeted.sweep(parse_attack("apgd-dlr"), model)

    state.begin("APGD-CE", threat)
    untargeted = _Pairs(state, None, torch.minimum(untargeted_gaps, targeted.gaps.amin(1))[:, None])
    untargeted.sweep(parse_attack("apgd"), model)

    # On a rugged loss each restart breaks a few more. On a smooth one, few pairs are close enough to be retried.
    stage = state.begin("Restarts on close calls", threat)
    retry = parse_attack("apgd+margin")
    targeted.most_closed = max(targeted.most_closed or 0, untargeted.most_closed or 0)
    fruitless = 0
    for _ in range(_MOST_RESTARTS):
        found = stage.found
        targeted.sweep(retry, model, best_only=True)
        fruitless = 0 if stage.found > found else fruitless + 1
        if fruitless == _FRUITLESS_RESTARTS:
            break

    state.begin("Close calls in fp32", threat)
    targeted.most_closed = None  # how much low precision has cost differs between models, so measure it afresh
    targeted.sweep(retry, state.fast_model(threat, "fp32"), best_only=True)
    return torch.minimum(untargeted.gaps[:, 0], targeted.gaps.amin(1))


def _rank_targets(state: EvaluationState, model: FastModel, untargeted_gaps: Tensor) -> Tensor:
    """Gaps after a short attack on each rival in turn. A rival beyond the image's reach keeps an infinite gap."""
    attack = parse_attack("apgd(steps=10)+margin")
    gaps = torch.full_like(state.clean.gaps, torch.inf)
    nearest = state.clean.gaps[:, 0]
    reach = nearest - untargeted_gaps
    for rank, clean_gaps in enumerate(state.clean.gaps.T):
        is_within_reach = (clean_gaps <= nearest + _SAFETY * reach.abs()) | (rank < _ALWAYS_RANKED)
        rows = rows_where(state.robust & is_within_reach)
        gaps[rows, rank] = -state.attack(attack, model, rows, state.clean.rivals[rows, rank])
        reach[rows] = torch.maximum(reach[rows], (clean_gaps - gaps[:, rank])[rows])
    return gaps


@dataclass
class _Pairs:
    """Tensors are [images, rivals]. Without `rivals`, one column stands for an untargeted attack."""

    state: EvaluationState
    rivals: Tensor | None
    gaps: Tensor
    most_closed: float | None = None
    """The largest share of a clean gap that a sweep has been seen to close."""

    @property
    def limit(self) -> float:
        return torch.inf if self.most_closed is None else max(_SAFETY * self.most_closed, _CLOSE_CALL)

    def sweep(self, attack: Attack, model: FastModel, *, best_only: bool = False) -> None:
        """Attacks pairs in waves, by the share of their image's clean gap that is left, and lowers their gaps."""
        state = self.state
        clean_gaps = state.clean.gaps[:, 0].clamp_min(1e-12)
        shares = self.gaps / clean_gaps[:, None]
        waiting = shares.isfinite()
        if best_only:
            waiting &= torch.arange(shares.shape[1]) == shares.argmin(1, keepdim=True)
        size = _FIRST_WAVE
        while len(queue := (waiting & state.robust[:, None] & (shares <= self.limit)).nonzero()):
            queue = queue[shares[queue[:, 0], queue[:, 1]].argsort(stable=True)]
            wave = queue[:size]
            if self.most_closed is None:  # pairs that look hopeless may only have been attacked badly, so try some
                rest = queue[size:]
                wave = torch.cat([wave, rest[state.shuffled(rest[:, 0], "controls")[:_CONTROLS]]])
            rows, ranks = wave.T
            margins = state.attack(attack, model, rows, None if self.rivals is None else self.rivals[rows, ranks])
            left = torch.minimum(self.gaps[rows, ranks], (-margins).clamp_min(0))
            closed = (self.gaps[rows, ranks] - left) / clean_gaps[rows]
            self.gaps[rows, ranks] = left
            waiting[rows, ranks] = False
            self.most_closed = max(self.most_closed or 0, float(closed.max()))
            size *= 4
