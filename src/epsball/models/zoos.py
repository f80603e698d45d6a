"""Models by name from timm, transformers and torchvision, each with the preprocessing that its weights expect."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from epsball.framing import Framing
from epsball.messages import EpsballError, require, unknown
from epsball.models import architectures
from epsball.models.checkpoints import State, class_count
from epsball.models.defences import DEFENCES
from epsball.models.model import Model

_IMAGENET_CLASSES = 1000


def is_timm_name(name: str) -> bool:
    import timm

    return timm.is_model(name)


def check_timm_name(name: str, aliases: Iterable[str]) -> None:
    import timm

    if not timm.is_model(name):
        raise unknown("model", name, [*aliases, *timm.list_models(), *architectures.NAMES, *DEFENCES])
    if "." in name and name not in (tags := timm.list_pretrained(f"{name.partition('.')[0]}.*")):
        raise unknown("model", name, tags)


def from_timm(name: str, weights: State | None) -> Model:
    import timm

    build = lambda **options: timm.create_model(name, pretrained=weights is None, **options)  # noqa: E731
    network = _sized_for(weights, build)
    config = timm.data.resolve_model_data_config(network)
    channels, height, width = config["input_size"]
    framing = Framing(
        (height, width), channels, config["crop_pct"], config["crop_mode"] == "squash", config["interpolation"]
    )
    card: Any = network.pretrained_cfg
    names = card.get("label_names") if weights is None else None
    classes: Any = network.num_classes
    return Model(network, name, framing, config["mean"], config["std"], names or _imagenet_names(classes))


def torchvision_weights(name: str) -> Any:
    import torchvision

    architecture, _, tag = name.partition(".")
    known = torchvision.models.list_models(torchvision.models)
    if architecture not in known:
        raise unknown("torchvision model", architecture, known)
    published = torchvision.models.get_model_weights(architecture).__members__
    if (chosen := published.get(tag.upper() or "DEFAULT")) is None:
        raise unknown(f"weights for {architecture}", tag, published)
    return chosen


def from_torchvision(name: str, weights: State | None) -> Model:
    import torchvision

    architecture, chosen = name.partition(".")[0], torchvision_weights(name)
    if weights is None:
        network = torchvision.models.get_model(architecture, weights=chosen)
    else:
        network = _sized_for(weights, lambda **options: torchvision.models.get_model(architecture, **options))
    preset = chosen.transforms()
    side = preset.crop_size[0]
    framing = Framing((side, side), 3, side / preset.resize_size[0], interpolation=preset.interpolation.value)
    names = _imagenet_names(class_count(network, network.state_dict()))
    return Model(network, f"torchvision:{name}", framing, preset.mean, preset.std, names)


def from_hub(repository: str, weights: State | None) -> Model:
    """A Hub repository or a local copy of one, in timm's layout or that of transformers."""
    from huggingface_hub import hf_hub_download

    local = Path(repository).is_dir()
    config = Path(repository, "config.json") if local else Path(hf_hub_download(repository, "config.json"))
    if "architecture" in json.loads(config.read_bytes()):
        model = from_timm(f"{'local-dir' if local else 'hf-hub'}:{repository}", weights)
        model.name = repository
        return model
    return _from_transformers(repository, download=weights is None)


def _from_transformers(repository: str, download: bool) -> Model:
    try:
        import transformers
    except ImportError:
        raise EpsballError(f"{repository} needs transformers: pip install 'epsball[transformers]'") from None

    auto, options = transformers.AutoModelForImageClassification, {"trust_remote_code": False, "dtype": torch.float32}
    if download:
        network, report = auto.from_pretrained(repository, output_loading_info=True, **options)
        require(
            not report["missing_keys"], f"{repository} has no trained classification head. Choose a fine-tuned model."
        )
    else:
        network = auto.from_config(
            transformers.AutoConfig.from_pretrained(repository, trust_remote_code=False), **options
        )
    processor = transformers.AutoImageProcessor.from_pretrained(repository, trust_remote_code=False)
    # The processor sees values up to 255, and Model sees values up to 1.
    scale = 255 * (processor.rescale_factor if processor.do_rescale else 1)
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
    names = [network.config.id2label[index] for index in range(network.config.num_labels)]
    framing = _processor_framing(processor, getattr(network.config, "num_channels", 3))
    return Model(network, repository, framing, torch.tensor(mean) / scale, torch.tensor(std) / scale, names)


def _processor_framing(processor: Any, channels: int) -> Framing:
    from PIL.Image import Resampling

    resized = dict(processor.size)
    squash = bool(resized.get("height"))
    height, width = (resized["height"], resized["width"]) if squash else (resized["shortest_edge"],) * 2
    interpolation = Resampling(processor.resample).name.lower()
    if getattr(processor, "do_center_crop", False):
        crop = dict(processor.crop_size)
        return Framing(
            (crop["height"], crop["width"]), channels, min(crop["height"] / height, 1), squash, interpolation
        )
    if getattr(processor, "crop_pct", None) and not squash:  # ConvNeXt's processor squashes from 384 pixels up
        small = height < 384
        return Framing((height, width), channels, processor.crop_pct if small else 1, not small, interpolation)
    return Framing((height, width), channels, 1, squash, interpolation)


def _sized_for(weights: State | None, build: Callable[..., nn.Module]) -> nn.Module:
    """The architecture, with as many classes as a fine-tuned checkpoint has."""
    network = build()
    classes = None if weights is None else class_count(network, weights)
    return network if classes in (None, class_count(network, network.state_dict())) else build(num_classes=classes)


def _imagenet_names(classes: int | None) -> list[str] | None:
    from timm.data import ImageNetInfo

    return ImageNetInfo().label_descriptions() if classes == _IMAGENET_CLASSES else None  # type: ignore[return-value]
