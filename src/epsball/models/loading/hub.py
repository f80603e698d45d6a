"""Hub repositories and local copies of them, in timm's layout or that of transformers."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from epsball.core.preprocessing import Preprocessing, parse_size
from epsball.models.loading import processors
from epsball.models.loading.checkpoints import StateDict
from epsball.models.loading.weights import saved_for, sized_for
from epsball.models.model import Model
from epsball.runtime.downloads import limit_hub_timeout
from epsball.runtime.messages import EpsballError, first_line, option, require

# A config could otherwise name an attention kernel, to be fetched and run.
_OPTIONS = {"trust_remote_code": False, "attn_implementation": None, "dtype": torch.float32}


def by_name(repository: str, weights: StateDict | None, described: bool) -> Model:
    """`described` says that the preprocessing is known from elsewhere, so that no image processor is needed."""
    from huggingface_hub import hf_hub_download

    limit_hub_timeout()
    local = Path(repository).is_dir()
    config = Path(repository, "config.json") if local else Path(hf_hub_download(repository, "config.json"))
    if "architecture" in json.loads(config.read_bytes()):
        from epsball.models.loading import timm_models

        model = timm_models.by_name(f"{'local-dir' if local else 'hf-hub'}:{repository}", weights)
    else:
        model = _from_transformers(repository, weights, described)
    model.name = repository
    model.origin = str(Path(repository).resolve()) if local else repository
    return model


def under_current_names(network: nn.Module, weights: StateDict) -> StateDict:
    """transformers saves some weights under other names than it gives them in memory, and converts them on loading."""
    kind: Any = type(network)
    if kind.__module__.startswith("transformers.") and len(saved_for(network, weights)) < len(network.state_dict()):
        with suppress(RuntimeError, ValueError):  # loading them as they are will show what does not fit
            loaded, report = kind.from_pretrained(
                None, config=network.config, state_dict=dict(weights), output_loading_info=True
            )
            if not report["missing_keys"] and not report["unexpected_keys"]:
                return dict(loaded.state_dict())
    return weights


def _from_transformers(repository: str, weights: StateDict | None, described: bool) -> Model:
    try:
        import transformers
    except ImportError:
        raise EpsballError(f"{repository} needs transformers: pip install 'epsball[transformers]'") from None

    network = _network(transformers, repository, weights)
    config = network.config
    names = [config.id2label[index] for index in range(config.num_labels)]
    own_names = None if names == [f"LABEL_{index}" for index in range(len(names))] else names
    size = getattr(getattr(config, "vision_config", config), "image_size", None)
    preprocessing = Preprocessing(parse_size(size) if size else None, getattr(config, "num_channels", 3))
    plain = Model(network, repository, preprocessing, class_names=own_names)
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(repository, trust_remote_code=False)
        return processors.with_processor(plain, processor)
    except (OSError, ValueError) as error:
        problem = str(error) if isinstance(error, EpsballError) else f"has no image processor ({first_line(error)})."
        cure = f"Say what the model expects with {option('mean')}, {option('std')} and {option('size')}."
        require(described, f"{repository} {problem} {cure}")
        return plain


def _network(transformers: Any, repository: str, weights: StateDict | None) -> Any:
    auto = transformers.AutoModelForImageClassification
    if weights is None:
        network, report = auto.from_pretrained(repository, output_loading_info=True, **_OPTIONS)
        require(
            not report["missing_keys"], f"{repository} has no trained classification head. Choose a fine-tuned model."
        )
        return network

    def build(num_classes: int | None = None) -> Any:
        config = transformers.AutoConfig.from_pretrained(repository, trust_remote_code=False)
        config.num_labels = num_classes or config.num_labels
        return auto.from_config(config, **_OPTIONS)

    return sized_for(weights, build)
