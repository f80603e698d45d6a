"""`load`: every way of naming a model."""

import dataclasses
import os
import re
from collections.abc import Callable, Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from epsball.files import CARD
from epsball.framing import Framing, Size, parse_size
from epsball.messages import EpsballError, Unavailable, first_line, note, require
from epsball.models import architectures, trained, zoos
from epsball.models.blocks import find_blocks
from epsball.models.checkpoints import State, load_weights, read_weights
from epsball.models.model import Ensemble, Model, Statistic
from epsball.models.names import python_file, split_name, split_weights
from epsball.user_files import built_from

ModelLike = str | PathLike[str] | Callable[[Tensor], Any]


def load(
    model: ModelLike | Sequence[ModelLike],
    *,
    weights: str | PathLike[str] | None = None,
    pretrained: bool = True,
    mean: Statistic | None = None,
    std: Statistic | None = None,
    size: Size | None = None,
    channels: int | None = None,
    class_names: Sequence[str] | None = None,
    blocks: str | Sequence[str] = (),
    name: str | None = None,
    version: str | None = None,
) -> Model:
    """A differentiable module from images in [0, 1] to logits.

    `model` is a timm name, a Hub repository, "torchvision:NAME", "file.py:function", a folder that `train` wrote, a
    module, or a function that returns scores. A module is shared, not copied. A named model brings its own size,
    normalisation and class names, which the options replace. `weights` is a checkpoint to load, also written as
    "NAME=FILE". With `pretrained=False`, a model from timm, torchvision or the Hub starts from random weights.

    A list, or names joined by "+", make an ensemble, and "+jpeg", "+bits" or "+resize" put a defence in front.
    `blocks` names the repeated blocks of a model of no known family, as in "layer*", for attacks that work on them.
    `version` is for a model that computes outside torch: its stored results are used again only under the same one.
    """
    members, defences = split_name(model) if isinstance(model, str) else (_listed(model), [])
    name = name or (model.strip() if isinstance(model, str) and defences else None)
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        if len(members) == 1:
            base = _one(members[0], weights, pretrained)
        else:
            require(
                all(one is None for one in (weights, mean, std)),
                "Load each member with its own weights, mean and std, as NAME=FILE.",
            )
            base = _ensemble([load(member, pretrained=pretrained) for member in members])
    resized = None if size is None else parse_size(size)
    loaded = Model(
        base.network,
        name or base.name,
        dataclasses.replace(
            base.framing, size=resized or base.framing.size, channels=channels or base.framing.channels
        ),
        base.mean if mean is None else mean,
        base.std if std is None else std,
        base.class_names if class_names is None else class_names,
        resized or base.size,
        base.origin,
    )
    loaded.new_heads, loaded.folder = base.new_heads, base.folder
    loaded.is_trained = base.is_trained or base.folder is not None
    loaded.blocks = tuple(blocks.replace(",", " ").split() if isinstance(blocks, str) else blocks) or base.blocks
    loaded.defences = (*defences, *base.defences)
    loaded.version = base.version if version is None else version
    loaded.normalisation_is_guess = base.normalisation_is_guess and mean is None and std is None
    loaded.lacks_head = base.lacks_head
    loaded.bgr = base.bgr
    if blocks:
        find_blocks(loaded)  # a mistyped name fails here
    return loaded


def _listed(model: Any) -> list[Any]:
    members = list(model) if isinstance(model, list | tuple) else [model]
    require(bool(members), "An ensemble needs at least one model.")
    return members


def _one(model: ModelLike, weights: str | PathLike[str] | None, pretrained: bool) -> Model:
    name = None
    if isinstance(model, str) and weights is None:
        model, weights = split_weights(model)
        name = weights and f"{model.rpartition(':')[2]}={weights}"
    path = None if weights is None else Path(weights).expanduser()
    if isinstance(model, str | PathLike) and os.path.isfile(Path(model).expanduser() / CARD):
        folder = Path(model).expanduser()
        loaded = _from_training(folder, path or folder / trained.BEST)
    else:
        loaded = _with_weights(model, path, pretrained)
    loaded.name = name or loaded.name
    return loaded


def _ensemble(members: list[Model]) -> Model:
    first = members[0]
    return Model(Ensemble(members), "+".join(one.name for one in members), first.framing, class_names=first.class_names)


def _with_weights(model: ModelLike, path: Path | None, pretrained: bool) -> Model:
    """`path` is a checkpoint or a folder that `train` wrote."""
    from_training = path is not None and (path / CARD).is_file()
    state = None if path is None else read_weights(path / trained.BEST if from_training else path)
    if isinstance(model, str | PathLike):
        # The zoos download nothing if they are handed weights, even none.
        base = _by_name(str(model).strip(), {} if state is None and not pretrained else state).eval()
        base.origin = base.origin or str(model).strip()
    else:
        base = _wrapped(model, getattr(model, "__name__", type(model).__name__))
    if path is None or state is None:
        return base
    if from_training:
        return trained.restore(base, path, state)
    load_weights(base.module, state, path)
    base.folder = path.parent
    base.normalisation_is_guess |= isinstance(model, str | PathLike) and not python_file(str(model))
    return base


def _from_training(folder: Path, weights: Path) -> Model:
    architecture, state = trained.read_card(folder)["architecture"], read_weights(weights)
    require(
        architecture is not None,
        f"{folder} was trained from a module in memory. Name its architecture as the model, and the folder as weights.",
    )
    if python_file(architecture):
        note(f"Running {architecture} to build the model in {folder}.")
    return trained.restore(_by_name(architecture, state), folder, state)


def as_model(model: ModelLike | Sequence[ModelLike]) -> Model:
    return model if isinstance(model, Model) else load(model)


def is_from_a_library(name: str) -> bool:
    """Whether the architecture can be built with no download, and without running a user's code."""
    return re.fullmatch(r"(torchvision:)?[\w.-]+", name) is not None and not os.path.exists(name)


def check_name(name: str, aliases: Iterable[str] = ()) -> None:
    """Raises for a mistake that shows without loading anything. `aliases` are further names to suggest."""
    name, weights = split_weights(name)
    require(weights is None or os.path.exists(weights), f"There is no weights file at {weights}.")
    if file := python_file(name):
        require(os.path.isfile(Path(file).expanduser()), f"There is no Python file at {file}.")
        return
    require(not name.endswith(".py"), f"Name the function that builds the model: {name}:FUNCTION.")
    require(
        not os.path.isfile(name), f"{name} is a file. Name its architecture as the model, and give it as --weights."
    )
    if name.startswith("cifar-"):
        architectures.check_name(name)
    elif name.startswith("torchvision:"):
        zoos.torchvision_weights(name.partition(":")[2])
    elif os.path.isdir(name):
        known = any(Path(name, file).is_file() for file in (CARD, "config.json"))
        require(known or zoos.is_timm_name(name), f"{name} is no folder from train, and no copy of a Hub repository.")
    elif not name.startswith(("hf-hub:", "local-dir:")) and not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        require("/" not in name, f"There is no model at {name}.")
        zoos.check_timm_name(name, aliases)


def _by_name(name: str, weights: State | None) -> Model:
    check_name(name)
    function = name.rpartition(":")[2]
    if file := python_file(name):
        return _from_file(Path(file).expanduser(), function)
    try:
        if name.startswith("cifar-"):
            return architectures.by_name(name)
        if name.startswith("torchvision:"):
            model = zoos.from_torchvision(function, weights)
        elif ("/" in name and not name.startswith("hf-hub:")) or Path(name, "config.json").is_file():
            model = zoos.from_hub(name, weights)
        else:
            model = zoos.from_timm(name, weights)
        model.is_trained = weights is None
        return model
    except EpsballError:
        raise
    except Exception as error:  # three libraries and their HTTP clients each raise their own types
        raise Unavailable(
            f"Could not load {name!r}: {first_line(error)}\nCheck the name and the network, or give --weights."
        ) from error


def _from_file(path: Path, function: str) -> Model:
    built = built_from(path, function, lambda build: build())
    model = _wrapped(built, function)
    model.name, model.origin = function, f"{path.resolve()}:{function}"
    model.new_heads = []
    return model


def _wrapped(network: Any, name: str) -> Model:
    require(callable(network), f"A model is a name, a module or a function, not a {type(network).__name__}.")
    while isinstance(network, nn.DataParallel) or hasattr(network, "_orig_mod"):  # compiled code would ignore hooks
        network = network.module if isinstance(network, nn.DataParallel) else network._orig_mod
    if isinstance(network, Model):
        return network
    if not isinstance(network, nn.Module):
        return Model(network, name, Framing())
    first = next((module for module in network.modules() if isinstance(module, nn.Conv2d)), None)
    channels = first.in_channels if first is not None and first.in_channels in (1, 3) else None
    patches = getattr(network, "patch_embed", None) or getattr(network, "stem", None)
    model = Model(network, name, Framing(getattr(patches, "img_size", None), channels))
    # These libraries leave normalisation to the caller.
    library = type(network).__module__.partition(".")[0]
    model.normalisation_is_guess = hasattr(network, "pretrained_cfg") or library in ("torchvision", "transformers")
    return model
