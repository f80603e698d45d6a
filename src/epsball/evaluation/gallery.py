"""The few pictures that a report shows."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from epsball.core.losses import NO_ANSWER
from epsball.models.classifier import Classifier
from epsball.models.gradcam import GradCam
from epsball.results.outputs import Example
from epsball.runtime.messages import EpsballError


def pictures_of(clean: Tensor, adversarial: Tensor) -> tuple[dict[str, Tensor], float]:
    """The two images and their difference, and how many times that is magnified."""
    change = adversarial - clean
    largest = float(change.abs().max())
    pictures = {"clean": clean, "adversarial": adversarial, "perturbation": 0.5 + change / (2 * largest or 1)}
    return {name: picture[:3].float().cpu() for name, picture in pictures.items()}, 0.5 / largest if largest else 1.0


class Illustrator:
    """Shows how one model sees an image before and after an attack."""

    def __init__(self, classifier: Classifier, class_names: Sequence[str] | None) -> None:
        self._classifier = classifier
        self._class_names = classifier.model.class_names or class_names

    def __call__(
        self, clean: Tensor, adversarial: Tensor, label: int, answers: tuple[int, int], **captions: str
    ) -> Example:
        pictures, magnified = pictures_of(clean, adversarial)
        cams = self._cams(torch.stack([clean, adversarial]), label)
        return Example(
            {
                **captions,
                "model": self._classifier.model.name,
                "label": self._class_name(label),
                "before": self._class_name(answers[0]),
                "after": self._class_name(answers[1]),
                "wrong": answers[1] != label,
                "magnified": magnified,
            },
            pictures | {name: cam.float().cpu() for name, cam in cams.items()},
        )

    def _cams(self, pair: Tensor, label: int) -> dict[str, Tensor]:
        if self._classifier.meter is not None:
            return {}
        try:
            maps = self._gradcam(
                self._classifier.place(pair), torch.tensor([label, label], device=self._classifier.device)
            )
        except (EpsballError, RuntimeError):  # not every model has a grid of features, or gradients
            return {}
        return {"clean_cam": maps[:1], "adversarial_cam": maps[1:]}

    @cached_property
    def _gradcam(self) -> GradCam:
        return GradCam(self._classifier)

    def _class_name(self, number: int) -> str:
        if number == NO_ANSWER:
            return "no answer"
        names = self._class_names or ()
        return names[number].partition(",")[0] if number < len(names) else f"class {number}"
