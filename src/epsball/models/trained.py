"""The files in which `train` keeps a model: its weights, and a card that says how to rebuild it."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import nn

from epsball.files import CARD, write_atomically
from epsball.framing import Framing
from epsball.messages import EpsballError, require
from epsball.models.checkpoints import State, load_weights
from epsball.models.model import Model

FORMAT_VERSION = 1
BEST, LAST = "best.safetensors", "last.safetensors"


def replace_head(network: nn.Module, name: str, classes: int) -> None:
    """Gives one linear layer a new number of outputs. Its weights start at zero, so they disturb nothing below."""
    old = network.get_submodule(name)
    assert isinstance(old, nn.Linear)
    new = nn.Linear(old.in_features, classes, old.bias is not None, old.weight.device, old.weight.dtype)
    for parameter in new.parameters():
        nn.init.zeros_(parameter)
    network.set_submodule(name, new)


def write_card(folder: Path, model: Model) -> None:
    card = {
        "format_version": FORMAT_VERSION,
        "architecture": model.origin,
        "new_heads": model.new_heads,
        "framing": asdict(model.framing),
        "size": model.size,
        "mean": None if model.mean is None else model.mean.flatten().tolist(),
        "std": None if model.std is None else model.std.flatten().tolist(),
        "class_names": model.class_names,
    }
    write_atomically(folder / CARD, json.dumps(card, indent=1).encode())


def write_weights(path: Path, weights: State) -> None:
    plain = {name: value.to("cpu", memory_format=torch.contiguous_format, copy=True) for name, value in weights.items()}
    write_atomically(path, save(plain, {"format_version": str(FORMAT_VERSION)}))


def read_card(folder: Path) -> dict[str, Any]:
    try:
        card: dict[str, Any] = json.loads((folder / CARD).read_bytes())
        newer = card["format_version"] > FORMAT_VERSION
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise EpsballError(f"{folder} holds no {CARD} from epsball train.") from error
    require(not newer, f"{folder} was written by a newer epsball. Upgrade it.")
    return card


def restore(base: Model, folder: Path, state: State) -> Model:
    """The architecture `base`, with the head, weights and preprocessing that were trained into a folder."""
    card, network = read_card(folder), base.module
    for name in card["new_heads"]:
        require(f"{name}.weight" in network.state_dict(), f"{folder} was trained from another architecture.")
        replace_head(network, name, len(state[f"{name}.weight"]))
    load_weights(network, state, folder)
    framing = Framing(**card["framing"] | {"size": tuple(card["framing"]["size"])})
    preprocessing = (framing, card["mean"], card["std"], card["class_names"], card["size"] and tuple(card["size"]))
    model = Model(network, folder.resolve().name, *preprocessing, card["architecture"]).eval()
    model.new_heads, model.folder = card["new_heads"], folder
    return model
