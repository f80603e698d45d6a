"""The classes of a named model."""

from collections.abc import Callable

from torch import nn

from epsball.models.loading.checkpoints import StateDict
from epsball.models.loading.weights import class_count


def sized_for(weights: StateDict | None, build: Callable[..., nn.Module]) -> nn.Module:
    """The architecture, with as many classes as a fine-tuned checkpoint has."""
    network = build()
    classes = class_count(network, weights) if weights else None
    return network if classes in (None, class_count(network, network.state_dict())) else build(num_classes=classes)


def imagenet_names(classes: int | None) -> list[str] | None:
    """Those of ImageNet-1k, or of the larger part of ImageNet that has this many."""
    from timm.data import ImageNetInfo, infer_imagenet_subset

    subset = infer_imagenet_subset({"num_classes": classes})
    return None if subset is None else list(ImageNetInfo(subset).label_descriptions())
