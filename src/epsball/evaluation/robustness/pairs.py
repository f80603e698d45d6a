"""Choosing what to attack next, so that passes are spent only where they can change the answer.

The unit of work is a pair of an image and a rival class. Its gap is how far the rival's logit is below the label's
at the best point so far. How much of a gap an attack can close differs widely between models, so it is measured on
the model at hand: a sweep works from the smallest gaps upwards, and stops well beyond the most that it has achieved.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from epsball.attacks.attack import Attack
from epsball.evaluation.robustness.state import EvaluationState
from epsball.models.fast.model import FastModel

_FIRST_WAVE = 48
_SMALLEST_WAVE = 16
_CONTROLS = 16
_PAIRS_PER_OUTLIER = 100


@dataclass
class Pairs:
    """Tensors are [images, rivals]. Without `rivals`, one column stands for an untargeted attack."""

    state: EvaluationState
    rivals: Tensor | None
    gaps: Tensor
    scale: Tensor
    """[images]: the nearest rival's gap on the clean image, of which other gaps are taken as shares."""

    @property
    def shares(self) -> Tensor:
        return self.gaps / self.scale.clamp_min(1e-12)[:, None]

    def within(self, limit: float, best_only: bool = False) -> Tensor:
        """Marks the survivors' pairs that have at most this share left."""
        shares = self.shares
        chosen = shares.isfinite() & (shares <= limit) & self.state.robust[:, None]
        if best_only:
            chosen &= torch.arange(shares.shape[1]) == shares.argmin(1, keepdim=True)
        return chosen

    def attack(self, attack: Attack, model: FastModel, pairs: Tensor, restarts: int = 1) -> Tensor:
        """Lowers the gaps of these [count, 2] pairs. Returns how far, as shares: negative where this did worse."""
        rows, ranks = pairs.T
        targets = None if self.rivals is None else self.rivals[rows, ranks].repeat(restarts)
        numbers = torch.arange(restarts).repeat_interleave(len(rows))
        margins = self.state.attack(attack, model, rows.repeat(restarts), targets, restarts=numbers)
        left = -margins.view(restarts, len(rows)).amax(0).clamp_max(0)
        closed = (self.gaps[rows, ranks] - left) / self.scale[rows].clamp_min(1e-12)
        self.gaps[rows, ranks] = torch.minimum(self.gaps[rows, ranks], left)
        return closed

    def most_closed(self, pairs: Tensor, closed: Tensor) -> float:
        """The largest of what `attack` has returned, apart from the top hundredth where that broke nothing.

        The very largest grows with the number of pairs, and so would the passes that each image gets.
        """
        usual = closed.topk(1 + len(closed) // _PAIRS_PER_OUTLIER).values[-1]
        is_broken = self.gaps[pairs[:, 0], pairs[:, 1]] == 0
        return float(closed.where(is_broken, usual).max())

    def sweep(
        self,
        attack: Attack,
        model: FastModel,
        safety: float,
        least: float,
        expected: float = torch.inf,
        best_only: bool = False,
    ) -> float:
        """Attacks pairs in waves, up to `safety` times the most that has been closed, and at least up to `least`.

        Returns that limit. An earlier sweep's, as `expected`, makes the first wave smaller if few pairs are within it.
        """
        waiting = self.within(torch.inf, best_only)
        size = min(max(int(self.within(expected, best_only).sum()), _SMALLEST_WAVE), _FIRST_WAVE)
        limit = None
        while len(queue := (waiting & self.within(torch.inf if limit is None else limit)).nonzero()):
            queue = queue[self.shares[queue[:, 0], queue[:, 1]].argsort(stable=True)]
            wave, rest = queue[:size], queue[size:]
            if limit is None:  # pairs that look hopeless may only have been attacked badly, so try some
                wave = torch.cat([wave, rest[self.state.shuffled(rest[:, 0], "controls")[:_CONTROLS]]])
            limit = max(limit or least, safety * self.most_closed(wave, self.attack(attack, model, wave)))
            waiting[wave[:, 0], wave[:, 1]] = False
            size *= 4
        return limit or least
