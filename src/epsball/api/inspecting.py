"""`gradcam` and `fit_heads`."""

from typing import TYPE_CHECKING, Annotated, Any

import epsball as eb
from epsball.api import options
from epsball.api.declaring import Option, with_checked_options
from epsball.runtime.messages import require

if TYPE_CHECKING:
    from torch import Tensor, nn


@with_checked_options
def gradcam(
    model: options.Model,
    images: Any,
    labels: Any = None,
    *,
    layer: "str | nn.Module | None" = None,
    batch_size: options.BatchSize = None,
    device: options.Device = None,
) -> "Tensor":
    """[N, H, W] maps in [0, 1] of where the model finds evidence for each label, or without labels, for its answer.

    `layer` is a module or its name. The default is the last grid of features in a convolutional network, and the
    last block's first norm in a ViT or Mixer.
    """
    import torch

    from epsball.api import jobs
    from epsball.models.gradcam import GradCam

    with jobs.running("gradcam", batch_size=batch_size, device=device) as job:
        samples = job.samples(model, images, labels)
        classifier = samples.classifier
        explain = GradCam(classifier, layer)
        maps = torch.empty(len(samples), *classifier.example.shape[2:], device=getattr(images, "device", None))
        for positions in samples.pools(classifier.batch_size):
            classes = None if samples.labels is None else samples.labels[positions].to(classifier.device)
            maps[positions] = explain(samples.images(positions), classes).to(maps)
        return maps


@with_checked_options
def fit_heads(
    model: options.Model,
    images: Any,
    labels: Any = None,
    *,
    to: Annotated[
        str,
        Option(
            "labels, outputs for the model's own, or auto: labels if there are 10 images per class.",
            choices=("auto", "labels", "outputs"),
        ),
    ] = "auto",
    seed: options.Seed = 0,
    batch_size: options.BatchSize = None,
    precision: options.Precision = "auto",
    device: options.Device = None,
) -> "eb.Heads":
    """Trains one linear head per block, for `+tr`. Keep them with `.save(path)`.

    With few images, the model's outputs are better to fit to than labels, since they say something about every class.
    """
    from epsball.api import jobs
    from epsball.evaluation import head_fitting
    from epsball.models.fast.tuning import tune

    with jobs.running("fit-heads", seed=seed, batch_size=batch_size, device=device) as job:
        samples = job.samples(model, images, labels)
        require(len(samples) > 0, "There are no images to fit heads on.")
        require(to != "labels" or samples.labels is not None, "This data has no labels to fit heads to.")
        has_many_labels = samples.labels is not None and len(samples) >= 10 * samples.classifier.classes
        fast_model = tune(samples.classifier, precision, needs_gradients=False)
        to_labels = has_many_labels if to == "auto" else to == "labels"
        return head_fitting.fit_heads(fast_model, samples, seed, to_labels=to_labels)
