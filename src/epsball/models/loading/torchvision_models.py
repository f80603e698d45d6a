"""torchvision's models."""

from typing import Any

import torchvision
from torch import nn

from epsball.core.preprocessing import Preprocessing
from epsball.models.loading.checkpoints import StateDict
from epsball.models.loading.timm_models import imagenet_names
from epsball.models.loading.trained import replace_head
from epsball.models.loading.weights import class_count, saved_for, sized_for
from epsball.models.model import Model
from epsball.runtime.messages import unknown

_AUXILIARY_HEADS = {"inception_v3": ("AuxLogits.fc",), "googlenet": ("aux1.fc2", "aux2.fc2")}


def published_weights(name: str) -> Any:
    architecture, _, tag = name.partition(".")
    known = torchvision.models.list_models(torchvision.models)
    if architecture not in known:
        raise unknown("torchvision model", architecture, known)
    published = torchvision.models.get_model_weights(architecture).__members__
    if (chosen := published.get(tag.upper() or "DEFAULT")) is None:
        raise unknown(f"weights for {architecture}", tag, published)
    return chosen


def by_name(name: str, weights: StateDict | None) -> Model:
    name = name.removeprefix("torchvision:")
    architecture = name.partition(".")[0]
    chosen = published_weights(name)
    if weights is None:
        network = torchvision.models.get_model(architecture, weights=chosen)
    else:
        network = _as_with_published_weights(architecture, chosen, weights)
    preset = chosen.transforms()
    side = preset.crop_size[0]
    preprocessing = Preprocessing(
        (side, side), 3, side / preset.resize_size[0], interpolation=preset.interpolation.value
    )
    names = imagenet_names(class_count(network, network.state_dict()))
    return Model(network, f"torchvision:{name}", preprocessing, preset.mean, preset.std, names)


def _as_with_published_weights(architecture: str, chosen: Any, weights: StateDict) -> nn.Module:
    """Some builders make another network when they are given weights, and they take none from a file."""
    options: dict[str, Any] = {}
    if architecture.startswith("vit_"):
        options["image_size"] = chosen.meta["min_size"][0]
    heads = _AUXILIARY_HEADS.get(architecture, ())
    if heads:
        saved_heads = any(f"{heads[0]}." in name for name in weights)
        options = {"transform_input": True, "aux_logits": saved_heads or not weights, "init_weights": not weights}
    network = sized_for(weights, lambda **size: torchvision.models.get_model(architecture, **options, **size))
    saved = saved_for(network, weights) if heads else {}
    for head in heads:  # fine-tuning often leaves them with ImageNet's classes
        if f"{head}.weight" in saved:
            replace_head(network, head, len(saved[f"{head}.weight"]))
    return network
