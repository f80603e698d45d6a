"""Keeping training from giving up a class, whether it is rare or hard."""

import torch
from torch import Tensor

from epsball.core.losses import pick
from epsball.runtime.distributed import process_group

_RARITY = 1.2
_HARDNESS = 0.7
_MOST_WEIGHT = 4.0
_UNEVEN = 1.5


class Balance:
    """A rare class must win by more in training (Menon et al., 2021), and a hard one weighs more in the next epoch."""

    def __init__(self, shares: Tensor) -> None:
        # A class with no images keeps its logit, so that training still pushes it down.
        relative = (shares / shares.max()).where(shares > 0, 1)
        self.is_uneven = bool(relative.min() < 1 / _UNEVEN)
        self.offsets = _RARITY * relative.log()
        """Added to the logits in the loss, and nowhere else."""
        self.weights = torch.ones_like(shares)
        self.sums = shares.new_zeros(2, len(shares))
        """By class, this epoch's probabilities of the label, and its images."""

    def observe(self, logits: Tensor, labels: Tensor) -> None:
        probabilities = pick(logits.detach().softmax(1), labels).to(self.sums)
        self.sums.index_add_(1, labels, torch.stack([probabilities, torch.ones_like(probabilities)]))

    def end_epoch(self) -> None:
        process_group().average_(self.sums)
        total, count = self.sums * process_group().size
        overall = total.sum() / count.sum()
        by_class = (total + overall) / (count + 1)  # so that a class with no images counts as an ordinary one
        self.weights = (overall / by_class).pow(_HARDNESS).clamp(1 / _MOST_WEIGHT, _MOST_WEIGHT)
        self.sums.zero_()
