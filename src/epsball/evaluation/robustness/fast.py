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
from epsball.core.threats import Threat
from epsball.evaluation.robustness.state import EvaluationState
from epsball.models.fast.model import FastModel

_SAFETY = 2.0
"""A gap is given up when it is this many times what has been seen to close."""
_CLOSE_CALL = 0.03
"""The share of its clean gap below which a pair is always tried."""
_FIRST_WAVE, _CONTROLS = 48, 16
_MOST_RESTARTS, _FRUITLESS_RESTARTS = 10, 2


def gradient_stages(state: EvaluationState, threat: Threat) -> Tensor:
    """Returns the smallest gap that is left for each image."""
    quick = state.quick(threat)
    state.begin("APGD-CE, 10 steps", threat)
    untargeted = torch.full((len(state.samples),), torch.inf)
    survivors = state.survivors()
    untargeted[survivors] = -state.attack(parse_attack("apgd(steps=10)"), quick, survivors)

    state.begin("Rank the targets", threat)
    gaps = _rank_targets(state, quick, untargeted)
    pairs = _Pairs(state, state.gaps.clamp_min(1e-12), state.rivals, gaps)
    anywhere = _Pairs(state, pairs.clean_gaps[:, :1], None, untargeted[:, None])

    state.begin("APGD-T", threat)
    pairs.sweep(parse_attack("apgd-dlr"), quick)
    state.begin("APGD-CE", threat)
    anywhere.gaps = torch.minimum(anywhere.gaps, pairs.gaps.amin(1, keepdim=True))
    anywhere.sweep(parse_attack("apgd"), quick)

    # On a rugged loss each restart breaks a few more. On a smooth one, few pairs are close enough to be retried.
    stage, retry, fruitless = state.begin("Restarts on close calls", threat), parse_attack("apgd+margin"), 0
    pairs.most_closed = max(pairs.most_closed or 0, anywhere.most_closed or 0)
    for _ in range(_MOST_RESTARTS):
        found = stage.found
        pairs.sweep(retry, quick, best_only=True)
        fruitless = 0 if stage.found > found else fruitless + 1
        if fruitless == _FRUITLESS_RESTARTS:
            break
    state.begin("Close calls in fp32", threat)
    pairs.most_closed = None  # how much low precision has cost differs between models, so measure it afresh
    pairs.sweep(retry, state.exact, best_only=True)
    return torch.minimum(anywhere.gaps[:, 0], pairs.gaps.amin(1))


def _rank_targets(state: EvaluationState, quick: FastModel, untargeted: Tensor) -> Tensor:
    """Gaps after a short attack on each rival in turn. A rival beyond the image's reach keeps an infinite gap."""
    gaps = torch.full_like(state.gaps, torch.inf)
    reach = state.gaps[:, 0] - untargeted
    for rank in range(gaps.shape[1]):
        clean_gaps = state.gaps[:, rank]
        rows = (state.standing & ((clean_gaps <= state.gaps[:, 0] + _SAFETY * reach.abs()) | (rank < 2))).nonzero()[
            :, 0
        ]
        attack = parse_attack("apgd(steps=10)+margin")
        gaps[rows, rank] = -state.attack(attack, quick, rows, state.rivals[rows, rank])
        reach[rows] = torch.maximum(reach[rows], (clean_gaps - gaps[:, rank])[rows])
    return gaps


@dataclass
class _Pairs:
    """Tensors are [images, rivals]. Without `rivals`, one column stands for an untargeted attack."""

    state: EvaluationState
    clean_gaps: Tensor
    rivals: Tensor | None
    gaps: Tensor
    most_closed: float | None = None
    """The largest share of a clean gap that a sweep has been seen to close."""

    @property
    def limit(self) -> float:
        return torch.inf if self.most_closed is None else max(_SAFETY * self.most_closed, _CLOSE_CALL)

    def sweep(self, attack: Attack, fast_model: FastModel, *, best_only: bool = False) -> None:
        """Attacks pairs in waves, by the share of their image's clean gap that is left, and lowers their gaps."""
        state = self.state
        shares = self.gaps / self.clean_gaps[:, :1]
        waiting = shares.isfinite()
        if best_only:
            waiting &= torch.arange(shares.shape[1]) == shares.argmin(1, keepdim=True)
        size = _FIRST_WAVE
        while len(queue := (waiting & state.standing[:, None] & (shares <= self.limit)).nonzero()):
            queue = queue[shares[queue[:, 0], queue[:, 1]].argsort(stable=True)]
            wave = queue[:size]
            if self.most_closed is None:  # pairs that look hopeless may only have been attacked badly, so try some
                rest = queue[size:]
                wave = torch.cat([wave, rest[state.shuffled(rest[:, 0], "controls")[:_CONTROLS]]])
            rows, ranks = wave.T
            closest = state.attack(attack, fast_model, rows, None if self.rivals is None else self.rivals[rows, ranks])
            left = torch.minimum(self.gaps[rows, ranks], (-closest).clamp_min(0))
            closed = (self.gaps[rows, ranks] - left) / self.clean_gaps[rows, 0]
            self.gaps[rows, ranks], waiting[rows, ranks] = left, False
            self.most_closed, size = max(self.most_closed or 0, float(closed.max())), 4 * size
