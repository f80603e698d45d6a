"""timm's models. Importing timm takes seconds, so this module is imported only when one is named."""

from collections.abc import Iterable
from typing import Any

import timm

from epsball.core.preprocessing import Preprocessing
from epsball.models.defences import DEFENCES
from epsball.models.loading import architectures
from epsball.models.loading.checkpoints import StateDict
from epsball.models.loading.weights import class_count, sized_for
from epsball.models.model import Model
from epsball.runtime.downloads import limit_hub_timeout
from epsball.runtime.messages import unknown

_WIDEST_EMBEDDING = 4096


def check_name(name: str, aliases: Iterable[str]) -> None:
    if not timm.is_model(name):
        raise unknown("model", name, [*aliases, *timm.list_models(), *architectures.NAMES, *DEFENCES])
    if "." in name and name not in (tags := timm.list_pretrained(f"{name.partition('.')[0]}.*")):
        raise unknown("model", name, tags)


def by_name(name: str, weights: StateDict | None) -> Model:
    def build(**options: Any) -> Any:
        return timm.create_model(name, pretrained=weights is None, **options)

    limit_hub_timeout()
    network: Any = sized_for(weights, build)
    if weights and not network.num_classes:  # the file may have a head that the tag lacks
        headed = build(num_classes=2)
        head = [key for key in headed.state_dict() if key not in network.state_dict()]
        if head and (classes := class_count(headed, weights)):
            network = build(num_classes=classes)
    config = timm.data.resolve_model_data_config(network)
    names = network.pretrained_cfg.get("label_names")
    if not names or len(names) != network.num_classes:
        names = imagenet_names(network.num_classes)
    model = Model(network, name, _preprocessing(config), config["mean"], config["std"], names)
    model.lacks_head = not network.num_classes or _gives_embeddings(network, published=weights is None)
    return model


def imagenet_names(classes: int | None) -> list[str] | None:
    """Those of ImageNet-1k, or of the larger part of ImageNet that has this many."""
    subset = timm.data.infer_imagenet_subset({"num_classes": classes})
    return None if subset is None else list(timm.data.ImageNetInfo(subset).label_descriptions())


def _preprocessing(config: dict[str, Any]) -> Preprocessing:
    channels, height, width = config["input_size"]
    mode = config["crop_mode"]
    return Preprocessing(
        (height, width),
        channels,
        config["crop_pct"],
        mode == "squash",
        config["interpolation"],
        border=mode == "border",
        fill=tuple(round(255 * value) for value in config["mean"]) if mode == "border" else (0,),
        rounds_sides=mode == "border" or height != width,
    )


def _gives_embeddings(network: Any, published: bool) -> bool:
    """timm also counts a projection, such as CLIP's, as classes. Its real heads are for ImageNet-1k, or far wider."""
    card = network.pretrained_cfg
    name = f"{card.get('architecture')}.{card.get('tag')}"
    if card.get("label_names") or name not in timm.list_pretrained(name):
        return False
    original: Any = timm.get_pretrained_cfg(name)
    if network.num_classes != original.num_classes or network.num_classes > _WIDEST_EMBEDDING:
        return False
    return bool(network.num_classes != 1000 or (published and card["tag"].endswith("dino")))
