"""The check after each epoch, on images held out from training."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from epsball.attacks.attacker import Attacker, pool_size
from epsball.attacks.catalogue import parse_attack
from epsball.attacks.searches.ascent import Ascent
from epsball.core.batch import chunks
from epsball.core.losses import Goal
from epsball.core.rng import Rng
from epsball.core.threats import Threat
from epsball.models.classifier import Classifier
from epsball.models.fast.model import FastModel
from epsball.runtime.distributed import process_group
from epsball.runtime.messages import warn
from epsball.training.images import ImageSet
from epsball.training.step import perturbed

FGSM = Ascent(steps=1, share=1)
_MULTI_STEP = parse_attack("apgd(steps=10)")
_AS_GOOD = 0.005
"""A later epoch that is this close to the best is preferred, since the difference is noise."""


@dataclass(frozen=True)
class Epoch:
    epoch: int
    """Counted from 1 over all phases."""
    phase: str
    loss: float
    clean_accuracy: float
    fgsm_accuracy: float
    pgd_accuracy: float
    seconds: float
    """Of training, without this check."""


def accuracy(fast_model: FastModel, images: ImageSet, search: Ascent | None, threat: Threat, seed: int) -> float:
    """Accuracy on the attacked images alone, so it can exceed clean accuracy and give label leaking away."""
    classifier, right = fast_model.classifier, 0
    for batch, labels, ids in _pools(images, classifier):
        if search is not None:
            batch = perturbed(fast_model, search, threat, batch, labels, Rng.seeded(seed, ids).of_images(batch))
        right += int((classifier.predict(batch) == labels).sum())
    return sum(process_group().gather(right)) / len(images)


def clean_and_multi_step_accuracy(fast_model: FastModel, images: ImageSet, threat: Threat, seed: int) -> list[float]:
    classifier, counts = fast_model.classifier, torch.zeros(2, dtype=torch.long)
    attacker = Attacker(fast_model, _MULTI_STEP, threat, seed, white_box=True)
    for batch, labels, ids in _pools(images, classifier):
        right = classifier.predict(batch) == labels
        outcome = attacker(batch[right], Goal(labels[right]), ids[right])
        counts += torch.stack([right.sum(), (~outcome.solved).sum()]).cpu()
    return [count / len(images) for count in torch.stack(process_group().gather(counts)).sum(0).tolist()]


def _pools(images: ImageSet, classifier: Classifier) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """This process's pixels, labels and ids, on the device."""
    for rows in process_group().share(list(chunks(len(images), pool_size(classifier, len(images))))):
        pixels, labels = images.take(rows)
        yield classifier.place(pixels), labels.to(classifier.device), images.rows[rows].to(classifier.device)


def epoch_to_keep(epochs: list[Epoch], adversarial: bool) -> int:
    """The best of one phase's epochs."""
    scores = [epoch.pgd_accuracy if adversarial else epoch.clean_accuracy for epoch in epochs]
    return [epoch.epoch for epoch, score in zip(epochs, scores, strict=True) if score >= max(scores) - _AS_GOOD][-1]


def warn_of_collapse(epochs: list[Epoch]) -> None:
    """Names the first of one phase's epochs at which multi-step accuracy fell to under half of its best."""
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


def warn_of_leaking(clean: float, attacked: float, attack: str) -> None:
    if attacked > clean:
        warn(
            f"Accuracy under {attack} ({attacked:.1%}) is above clean accuracy ({clean:.1%}). That is label leaking: "
            "the model reads the label from the perturbation. Trust only the strong suite's figure."
        )
