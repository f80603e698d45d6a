"""Reasons not to take a figure at its face value."""

from collections.abc import Sequence

from torch import Tensor

from epsball.core.stats import chance_of_at_least
from epsball.evaluation.robustness.state import EvaluationState
from epsball.runtime.messages import some_of, warn

_LEAST_KAPPA = 0.1


def doubts(state: EvaluationState) -> list[str]:
    """Why an evaluation's robust accuracy does not show that the model is robust."""
    found = []
    if state.samples.labels is None:
        found.append("There were no true labels, so the figure is only agreement with clean predictions.")
    elif _ignores_the_image(state.clean_predictions, state.labels):
        found.append("The model is right no more often than if it gave the same answers without seeing the images.")
    if state.is_weak_bound:
        found.append("The model's gradients are missing or misleading, so the figure is only a weak upper bound.")
    return found


def warn_of_no_answer(model: str, images: Sequence[str]) -> None:
    if images:
        warn(
            f"{model} gave no answer, only NaN or infinite scores or an unknown class, for {len(images)} images, "
            f"clean or attacked: {some_of(images, 3)}. No answer counts as a wrong one."
        )


def _ignores_the_image(predicted: Tensor, labels: Tensor) -> bool:
    """By Cohen's kappa. On unbalanced data, always giving the commonest class is accurate and perfectly robust."""
    classes, counts = labels.unique(return_counts=True)
    if len(classes) < 2:
        return False
    total, right = len(labels), int((predicted == labels).sum())
    answered = [int((predicted == label).sum()) for label in classes]
    by_chance = sum(mine * count for mine, count in zip(answered, counts.tolist(), strict=True)) / total**2
    kappa = (right / total - by_chance) / (1 - by_chance)
    return kappa < _LEAST_KAPPA and chance_of_at_least(right, total, by_chance) > 0.01
