"""`gradcam` and `fit_heads`."""

from typing import Any

import torch
from torch import Tensor, nn

from epsball.api.jobs import model_for, running
from epsball.attacks.edits.heads import Heads
from epsball.data.loading import dataset
from epsball.evaluation.samples import Samples
from epsball.evaluation.settings import Settings
from epsball.evaluation.transfer import head_fitting
from epsball.models.fast.tuning import tune
from epsball.models.gradcam import GradCam
from epsball.models.loading.load import ModelLike
from epsball.runtime.devices import Device
from epsball.runtime.messages import require


def gradcam(
    model: ModelLike,
    images: Any,
    labels: Any = None,
    *,
    layer: str | nn.Module | None = None,
    batch_size: int | None = None,
    device: Device = None,
) -> Tensor:
    """[N, H, W] maps in [0, 1] of where the model finds evidence for each label, or without labels, for its answer.

    `layer` is a module or its name. The default is the last grid of features in a convolutional network, and the
    last block's first norm in a ViT or Mixer.
    """
    with running("gradcam", Settings(device=device)):
        data = dataset(images, labels)
        samples = Samples.of(data, model_for(data, model, device), device, batch_size)
        classifier = samples.classifier
        explain = GradCam(classifier, layer)
        maps = torch.empty(len(samples), *classifier.example.shape[2:], device=getattr(images, "device", None))
        for positions in samples.pools(classifier.batch_size):
            classes = None if samples.labels is None else samples.labels[positions].to(classifier.device)
            maps[positions] = explain(samples.images(positions), classes).to(maps)
        return maps


def fit_heads(
    model: ModelLike,
    images: Any,
    labels: Any = None,
    *,
    to: str = "auto",
    seed: int = 0,
    batch_size: int | None = None,
    precision: str = "auto",
    device: Device = None,
) -> Heads:
    """Trains one linear head per block, for `+tr`. Keep them with `.save(path)`.

    `to` is "labels", or "outputs" for the model's own. The default takes the labels if there are at least 10 images
    per class, and otherwise the outputs, which say something about every class.
    """
    require(to in ("auto", "labels", "outputs"), f"Heads are fitted to labels or outputs, not {to!r}.")
    with running("fit-heads", Settings(seed, device=device)):
        data = dataset(images, labels)
        samples = Samples.of(data, model_for(data, model, device), device, batch_size)
        require(len(samples) > 0, "There are no images to fit heads on.")
        require(to != "labels" or samples.labels is not None, "This data has no labels to fit heads to.")
        plenty = samples.labels is not None and len(samples) >= 10 * samples.classifier.classes
        to_labels = to == "labels" or (to == "auto" and plenty)
        return head_fitting.fit_heads(
            tune(samples.classifier, precision, needs_gradients=False), samples, seed, to_labels=to_labels
        )
