"""What training minimises."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from epsball.core.losses import CrossEntropy, Goal, Loss, pick, without
from epsball.runtime.messages import require

Forward = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Batch:
    clean: Tensor
    adversarial: Tensor
    labels: Tensor
    smoothing: float
    progress: float
    """How much of the phase is done, from 0 to 1."""

    def cross_entropy(self, logits: Tensor) -> Tensor:
        return F.cross_entropy(logits, self.labels, reduction="none", label_smoothing=self.smoothing)

    def both_logits(self, forward: Forward) -> tuple[Tensor, ...]:
        """Of the clean and the adversarial images. They share one pass, and so its BatchNorm statistics."""
        return forward(torch.cat([self.clean, self.adversarial])).chunk(2)


def kl_divergence(reference: Tensor, logits: Tensor) -> Tensor:
    """Per image, between two sets of logits. It stays in log space, where a probability of 0 does no harm."""
    log_reference = reference.log_softmax(1)
    return (log_reference.exp() * (log_reference - logits.log_softmax(1))).sum(1)


@dataclass(frozen=True)
class Divergence:
    """An attack's loss: how far the output has moved from the clean one."""

    def __call__(self, logits: Tensor, goal: Goal) -> Tensor:
        assert goal.clean_logits is not None
        return kl_divergence(goal.clean_logits, logits)


class TrainingLoss(ABC):
    attack_loss: Loss = CrossEntropy()
    """What the attack on each batch maximises."""

    @abstractmethod
    def __call__(self, forward: Forward, batch: Batch) -> Tensor | tuple[Tensor, Tensor]:
        """Each image's loss, and if they differ, its weight in the batch's mean."""


@dataclass(frozen=True)
class Standard(TrainingLoss):
    """Cross-entropy on the adversarial images (Madry et al., 2018)."""

    def __call__(self, forward: Forward, batch: Batch) -> Tensor:
        return batch.cross_entropy(forward(batch.adversarial))


@dataclass(frozen=True)
class Generalised(TrainingLoss):
    """Generalised cross-entropy (Zhang and Sabuncu, 2018), which spends less on images that cannot be saved.

    Its gradient is that of cross-entropy, times the label's probability to the power q. Unlike in the paper, q
    grows over the first third of a phase, because at the start no image looks as if it could be saved.
    """

    q: float = 0.7

    def __post_init__(self) -> None:
        require(0 <= self.q <= 1, f"gce's q lies in [0, 1], not {self.q}.")

    def __call__(self, forward: Forward, batch: Batch) -> tuple[Tensor, Tensor]:
        logits = forward(batch.adversarial)
        power = self.q * min(3 * batch.progress, 1)
        weights = pick(logits.detach().log_softmax(1), batch.labels).mul(power).clamp_min(-30).exp()
        return batch.cross_entropy(logits), weights


@dataclass(frozen=True)
class Trades(TrainingLoss):
    """TRADES (Zhang et al., 2019): cross-entropy on clean images, plus how far an attack can move the output.

    Unlike in the paper, the attack starts at a uniform point in the ball, and both kinds of image share one pass.
    """

    beta: float = 6.0

    attack_loss = Divergence()

    def __call__(self, forward: Forward, batch: Batch) -> Tensor:
        clean, adversarial = batch.both_logits(forward)
        return batch.cross_entropy(clean) + self.beta * kl_divergence(clean, adversarial)


@dataclass(frozen=True)
class Mart(TrainingLoss):
    """MART (Wang et al., 2020): boosted cross-entropy, plus a divergence that weighs most on misclassified images.

    Both kinds of image share one pass, as in `Trades`.
    """

    beta: float = 5.0

    def __call__(self, forward: Forward, batch: Batch) -> Tensor:
        clean, adversarial = batch.both_logits(forward)
        rival = without(adversarial, batch.labels).argmax(1)
        boost = adversarial.logsumexp(1) - without(adversarial, rival).logsumexp(1)  # -log(1 - p[rival])
        error = 1 - pick(clean.softmax(1), batch.labels)
        return batch.cross_entropy(adversarial) + boost + self.beta * error * kl_divergence(clean, adversarial)
