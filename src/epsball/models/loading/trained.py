"""The files in which `train` keeps a model: its weights, and a card that says how to rebuild it."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import nn

from epsball.core.preprocessing import Preprocessing
from epsball.models.loading.checkpoints import StateDict
from epsball.models.loading.weights import load_weights
from epsball.models.model import Model
from epsball.runtime.files import CARD, read_stored, write_atomically
from epsball.runtime.messages import EpsballError, require, some_of

FORMAT_VERSION = 1
BEST = "best.safetensors"
LAST = "last.safetensors"
_CARD_TYPES = {
    "architecture": str | None,
    "new_heads": list,
    "framing": dict,
    **dict.fromkeys(("size", "mean", "std", "class_names"), list | None),
}


def replace_head(network: nn.Module, name: str, classes: int) -> None:
    """Gives one linear layer a new number of outputs. Its weights start at zero, so they disturb nothing below."""
    old = network.get_submodule(name)
    assert isinstance(old, nn.Linear)
    new = nn.Linear(old.in_features, classes, old.bias is not None, old.weight.device, old.weight.dtype)
    for parameter in new.parameters():
        nn.init.zeros_(parameter)
    network.set_submodule(name, new)


def add_head(network: Any) -> None:
    """Gives a timm feature extractor a linear layer of zeros, which can then be sized for the data."""
    network.reset_classifier(1000)
    for parameter in network.get_classifier().parameters():
        nn.init.zeros_(parameter)
    network.to(next(network.parameters()))


def write_card(folder: Path, model: Model) -> None:
    card = {
        "format_version": FORMAT_VERSION,
        "architecture": model.origin,
        "new_heads": model.new_heads,
        **model.describe_input(),
        "class_names": model.class_names,
    }
    write_atomically(folder / CARD, json.dumps(card, indent=1).encode())


def write_weights(path: Path, weights: StateDict) -> None:
    plain = {name: value.to("cpu", memory_format=torch.contiguous_format, copy=True) for name, value in weights.items()}
    write_atomically(path, save(plain, {"format_version": str(FORMAT_VERSION)}))


def read_card(folder: Path) -> dict[str, Any]:
    card = read_stored(folder / CARD, FORMAT_VERSION)
    wrong = [key for key, kind in _CARD_TYPES.items() if not isinstance(card.get(key, ...), kind)]
    require(not wrong, f"{folder / CARD} is damaged: it has no usable {some_of(wrong)}. Copy or train it again.")
    return card


def framing_in(card: dict[str, Any], path: Path) -> Preprocessing:
    fields: dict[str, Any] = {key: tuple(one) if isinstance(one, list) else one for key, one in card["framing"].items()}
    try:
        return Preprocessing(**fields)
    except TypeError as error:
        raise EpsballError(f"{path} is damaged, or from a newer epsball: {error}") from error


def restore(base: Model, folder: Path, state: StateDict) -> Model:
    """The architecture `base`, with the head, weights and preprocessing that were trained into a folder."""
    card = read_card(folder)
    network: Any = base.module
    if base.lacks_head and any(name not in network.state_dict() for name in state):
        add_head(network)
    for name in card["new_heads"]:
        known = f"{name}.weight" in network.state_dict() and f"{name}.weight" in state
        require(known, f"{folder} was trained from another architecture.")
        replace_head(network, name, len(state[f"{name}.weight"]))
    load_weights(network, state, folder)
    model = Model(
        network,
        folder.resolve().name,
        framing_in(card, folder / CARD),
        mean=card["mean"],
        std=card["std"],
        class_names=card["class_names"],
        size=card["size"] and tuple(card["size"]),
        origin=base.origin or card["architecture"],
        bgr=card.get("bgr", False),
    ).eval()
    model.new_heads = card["new_heads"]
    model.folder = folder
    if "transform_input" in card:
        network.transform_input = card["transform_input"]
    elif hasattr(network, "transform_input") and str(card["architecture"]).startswith("torchvision:"):
        # The card does not say. It was on only in training from a download, which leaves GoogLeNet no auxiliary heads.
        network.transform_input = not network.aux_logits
        model.normalisation_is_guess = hasattr(network, "AuxLogits")
    return model
