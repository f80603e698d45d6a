"""The reasons not to take a measure of robustness at face value."""

import torch
from torch import Tensor

from epsball.core.stats import chance_of_at_least
from epsball.models.classifier import Classifier
from epsball.runtime.messages import option, warn

_LEAST_KAPPA = 0.1


def doubts(predicted: Tensor, labels: Tensor | None, is_weak_bound: bool) -> list[str]:
    found = []
    if labels is None:
        found.append("There were no true labels, so the figure is only agreement with clean predictions.")
    elif _ignores_the_image(predicted, labels):
        found.append("The model is right no more often than if it gave the same answers without seeing the images.")
    if is_weak_bound:
        found.append("The model's gradients are missing or misleading, so the figure is only a weak upper bound.")
    return found


def warn_of_black_box(classifier: Classifier, consequence: str) -> None:
    name, answers = classifier.model.name, "scores" if classifier.output.has_scores else "labels"
    why = f"{name} gives no gradients"
    if classifier.meter is not None:
        why = f"{name} was a black box with {classifier.meter.limit} queries for each image"
    if classifier.helper is not None:
        means = f"attacks on its {answers} were run, led by {classifier.helper.model.name}, which may be unlike it"
        cure = ""
    else:
        means = f"only attacks on its {answers} were run"
        cure = f" If you can, give its float form or a similar model as {option('gradients_from')}."
    warn(f"{why}, so {means}. They are weaker than its own gradients, so {consequence}.{cure}")


def _ignores_the_image(predicted: Tensor, labels: Tensor) -> bool:
    """By Cohen's kappa. On unbalanced data, always giving the commonest class is accurate and perfectly robust."""
    classes, counts = labels.unique(return_counts=True)
    if len(classes) < 2:
        return False
    right = int((predicted == labels).sum())
    times_answered = torch.stack([(predicted == label).sum() for label in classes])
    by_chance = int(times_answered @ counts) / len(labels) ** 2
    kappa = (right / len(labels) - by_chance) / (1 - by_chance)
    return kappa < _LEAST_KAPPA and chance_of_at_least(right, len(labels), by_chance) > 0.01
