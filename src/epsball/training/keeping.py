"""What the held-out figures decide: which epoch is kept, and whether training has collapsed."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from epsball.runtime.messages import warn

_FEWEST_IMAGES = 5
"""A fall or a gap of fewer held-out images than this is no evidence."""


@dataclass(frozen=True)
class Epoch:
    epoch: int
    """Counted from 1 over all phases."""
    phase: str
    loss: float
    clean_accuracy: float
    fgsm_accuracy: float
    pgd_accuracy: float
    """Robust accuracy."""
    seconds: float
    """Of training, without the check."""
    balanced_accuracy: float | None = None
    """The mean of the classes' robust accuracies. Format 1 did not record it."""

    def stored(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


@dataclass(frozen=True)
class Criterion:
    figure: str
    """A field of `Epoch`."""
    noise: float = 0.005
    """A later epoch that is this close to the best is preferred."""

    @classmethod
    def over_classes(cls, labels: Tensor) -> "Criterion":
        """For uneven classes, where plain accuracy rewards giving up the rare ones. Two of their images are noise."""
        counts = labels.unique(return_counts=True)[1]
        return cls("balanced_accuracy", min(max(2 / (len(counts) * int(counts.min())), cls.noise), 0.05))


def epoch_to_keep(epochs: Sequence[Epoch], criterion: Criterion, least_clean: float) -> int:
    """The best of one phase's epochs, or 0 if none has enough clean accuracy."""
    scores = {epoch.epoch: getattr(epoch, criterion.figure) for epoch in epochs if epoch.clean_accuracy >= least_clean}
    good_enough = max(scores.values(), default=0) - criterion.noise
    return max((number for number, score in scores.items() if score >= good_enough), default=0)


def has_overfitted(epochs: Sequence[Epoch], images: int, gap_suffices: bool) -> bool:
    """Whether the last of a phase's epochs shows catastrophic overfitting: robustness falls, and FGSM accuracy holds.

    A model that starts undefended may never have a height to fall from, which is what `gap_suffices` is for.
    """
    last = epochs[-1]
    best = max(epochs, key=lambda epoch: epoch.pgd_accuracy)
    least = max(0.05, _FEWEST_IMAGES / images)
    fell = _is_far_below(last.pgd_accuracy, best.pgd_accuracy, least) and last.fgsm_accuracy >= best.fgsm_accuracy
    has_gap = beats_only_fgsm(last.fgsm_accuracy, last.pgd_accuracy) and last.fgsm_accuracy - last.pgd_accuracy >= least
    return fell or (gap_suffices and has_gap)


def beats_only_fgsm(fgsm_accuracy: float, robust_accuracy: float) -> bool:
    return _is_far_below(robust_accuracy, fgsm_accuracy, least_gap=0.2)


def _is_far_below(value: float, reference: float, least_gap: float) -> bool:
    return value < reference / 2 and reference - value >= least_gap


def warn_of_collapse(epochs: Sequence[Epoch]) -> None:
    """Names the first of one phase's epochs at which robust accuracy fell to under half of its best."""
    for index, epoch in enumerate(epochs[1:], 1):
        best = max(epochs[:index], key=lambda earlier: earlier.pgd_accuracy)
        if best.pgd_accuracy >= 0.1 and epoch.pgd_accuracy < best.pgd_accuracy / 2:
            overfit = epoch.fgsm_accuracy >= best.fgsm_accuracy
            cause = "FGSM accuracy did not, which is catastrophic overfitting. Use n-fgsm or pgd"
            warn(
                f"Robustness collapsed at epoch {epoch.epoch}: multi-step accuracy fell from {best.pgd_accuracy:.0%} "
                f"to {epoch.pgd_accuracy:.0%}. {cause if overfit else 'Try a lower learning rate or a smaller eps'}."
            )
            return
