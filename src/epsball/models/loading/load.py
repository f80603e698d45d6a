"""`load`: every way of naming a model."""

import copy
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from epsball.core.preprocessing import Preprocessing, Size, parse_size
from epsball.models.blocks import find_blocks
from epsball.models.capabilities import checked_overrides
from epsball.models.loading import architectures, files, hub, robustbench_models, trained
from epsball.models.loading.checkpoints import StateDict, read_weights
from epsball.models.loading.names import python_file, split_name, split_weights
from epsball.models.loading.weights import load_weights
from epsball.models.model import Model, Statistic, ensemble_of
from epsball.runtime.files import CARD
from epsball.runtime.messages import EpsballError, Unavailable, first_line, note, option, require
from epsball.runtime.user_files import NotNamed, built_from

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
    capabilities: Mapping[str, Any] | None = None,
    gradients_from: ModelLike | Sequence[ModelLike] = (),
    trust: bool = False,
) -> Model:
    """A differentiable module from images in [0, 1] to logits.

    `model` is a timm name, a Hub repository, "torchvision:NAME", "file.py:function", "robustbench:NAME", a folder that
    `train` wrote, an ONNX, .pt2 or TorchScript file, a module, or a function that returns scores or class numbers. A
    module is shared, not copied. A named model brings its own size,
    normalisation and class names, which the options replace. `weights` is a checkpoint to load, also written as
    "NAME=FILE". With `pretrained=False`, a model from timm, torchvision or the Hub starts from random weights.

    A list, or names joined by "+", make an ensemble, and "+jpeg", "+bits" or "+resize" put a defence in front.
    `blocks` names the repeated blocks of a model of no known family, as in "layer*", for attacks that work on them.
    `version` is for a model that computes outside torch: its stored results are used again only under the same one.
    `capabilities` overrides the diagnosis: {"random": True}, {"batch_dependent": False} or {"access": "scores"}.

    `gradients_from` is one or several helpers for a model without gradients: its float form, or just a similar model.
    Examples are searched on them, and judged by the model alone. `trust` opens a file that could run code.
    """
    members: list[Any] = list(model) if isinstance(model, list | tuple) else [model]
    require(bool(members), "An ensemble needs at least one model.")
    members, defences = split_name(model) if isinstance(model, str) else (members, [])
    name = name or (model.strip() if isinstance(model, str) and defences else None)
    described = mean is not None or std is not None
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        if len(members) == 1:
            base = _one(members[0], weights, pretrained, described, trust)
        else:
            require(weights is None, "Load each member with its own weights, as NAME=FILE.")
            base = ensemble_of([load(member, pretrained=pretrained, trust=trust) for member in members])

    loaded = base.with_network(base.network)
    loaded.name = name or base.name
    resized = None if size is None else parse_size(size)
    loaded.size = resized or base.size
    loaded.preprocessing = replace(
        base.preprocessing,
        size=resized or base.preprocessing.size,
        channels=channels or base.preprocessing.channels,
    )
    if described:
        require(not base.members, "Load each member with its own mean and std, and make the ensemble of those.")
        require(
            not files.takes_levels(base), f"{base.name} takes uint8 and normalises that itself. Give no mean or std."
        )
        loaded.set_normalisation(base.mean if mean is None else mean, base.std if std is None else std)
    loaded.class_names = base.class_names if class_names is None else tuple(class_names)
    loaded.is_trained = base.is_trained or base.folder is not None
    loaded.defences = (*defences, *base.defences)
    loaded.version = base.version if version is None else version
    loaded.capabilities = base.capabilities | checked_overrides(capabilities or {})
    helpers = gradients_from if isinstance(gradients_from, list | tuple) else [gradients_from]
    require(not helpers or not base.members, f"Load each member with its own {option('gradients_from')}.")
    loaded.helpers = tuple(as_model(load(helper, trust=trust)) for helper in helpers) or base.helpers
    if blocks:
        loaded.blocks = tuple(blocks.replace(",", " ").split() if isinstance(blocks, str) else blocks)
        find_blocks(loaded)  # a mistyped name fails here
    return loaded


def _one(
    model: ModelLike, weights: str | PathLike[str] | None, pretrained: bool, described: bool, trust: bool
) -> Model:
    name = None
    if isinstance(model, str) and weights is None:
        model, weights = split_weights(model)
        name = weights and f"{model.rpartition(':')[2]}={weights}"
    path = None if weights is None else Path(weights).expanduser()
    if isinstance(model, str | PathLike) and os.path.isfile(Path(model).expanduser() / CARD):
        folder = Path(model).expanduser()
        loaded = _from_training(folder, path or folder / trained.BEST)
    elif isinstance(model, str | PathLike) and files.is_model_file(model):
        require(path is None, f"{model} holds its own weights.")
        loaded = files.by_path(Path(model).expanduser(), trust)
    else:
        loaded = _with_weights(model, path, pretrained, described)
    loaded.name = name or loaded.name
    return loaded


def _with_weights(model: ModelLike, path: Path | None, pretrained: bool, described: bool) -> Model:
    """`path` is a checkpoint or a folder that `train` wrote."""
    from_training = path is not None and (path / CARD).is_file()
    state = None if path is None else read_weights(path / trained.BEST if from_training else path)
    if isinstance(model, str | PathLike):
        # The model libraries download nothing if they are handed weights, even none.
        given = {} if state is None and not pretrained else state
        base = _builder(str(model).strip(), described or from_training)(given).eval()
        base.origin = base.origin or str(model).strip()
    else:
        base = _wrapped(model, getattr(model, "__name__", type(model).__name__))
    if path is None or state is None:
        return base
    if from_training:
        return trained.restore(base, path, state)
    normaliser = load_weights(base.module, hub.under_current_names(base.module, state), path)
    base.folder = path.parent
    base.normalisation_is_guess |= isinstance(model, str | PathLike) and not python_file(str(model))
    if normaliser is not None:
        base.set_normalisation(*normaliser)
    return base


def _from_training(folder: Path, weights: Path) -> Model:
    architecture = trained.read_card(folder)["architecture"]
    state = read_weights(weights)
    require(
        architecture is not None,
        f"{folder} was trained from a module in memory. Name its architecture as the model, and the folder as weights.",
    )
    if file := python_file(architecture):
        base = _from_file_named_earlier(folder, Path(file), architecture.rpartition(":")[2])
    else:
        base = _builder(architecture, described=True)(state)
    return trained.restore(base, folder, state)


def _from_file_named_earlier(folder: Path, file: Path, function: str) -> Model:
    """A card can come from anyone, so it may only point to code that the user has named themselves."""
    places = (folder / file, folder / file.name, folder.resolve().parent / file.name)
    path = next((place for place in places if os.path.isfile(place)), None)
    name = f"{path or file.name}:{function}"
    cure = f"name it: {option('model', name)} {option('weights', str(folder))}"
    if path is None:
        raise EpsballError(f"{folder} was trained from {file}, which is not there now. Find that file, and {cure}")
    try:
        model = _from_file(path, function, named=False)
    except NotNamed as error:
        raise EpsballError(
            f"Opening {folder} would run {error}, which you have not named with its present contents. If you trust "
            f"that code, {cure}"
        ) from None
    note(f"Ran {name} to build the model in {folder}.")
    return model


def as_model(model: ModelLike | Sequence[ModelLike]) -> Model:
    loaded = model if isinstance(model, Model) else load(model)
    for member in loaded.members:
        as_model(member)
    require(
        not loaded.lacks_head,
        f"{loaded.name} has no classification head: its outputs are features. Choose weights that were fine-tuned "
        "for a set of classes, or give it a head with `epsball train`.",
    )
    return loaded


def as_trainee(model: ModelLike) -> Model:
    """`as_model` for training, where a feature extractor gets a head."""
    loaded = model if isinstance(model, Model) else load(model)
    if not loaded.lacks_head:
        return loaded
    headed = loaded.with_network(copy.deepcopy(loaded.network))
    trained.add_head(headed.network)
    headed.lacks_head = False
    headed.class_names = None
    return headed


def is_from_a_library(name: str) -> bool:
    """Whether the architecture can be built with no download, and without running a user's code."""
    return re.fullmatch(r"(torchvision:)?[\w.-]+", name) is not None and not os.path.exists(name)


def check_name(name: str, aliases: Iterable[str] = ()) -> None:
    """Raises for a mistake that shows without loading anything. `aliases` are further names to suggest."""
    name, weights = split_weights(name)
    require(weights is None or os.path.exists(weights), f"There is no weights file at {weights}.")
    if not files.is_model_file(name):
        _builder(name, aliases=aliases)


def _builder(name: str, described: bool = False, aliases: Iterable[str] = ()) -> Callable[[StateDict | None], Model]:
    """What builds the named model: to fit some weights, or with None, from its published ones."""
    function = name.rpartition(":")[2]
    if file := python_file(name):
        require(os.path.isfile(Path(file).expanduser()), f"There is no Python file at {file}.")
        return lambda _: _from_file(Path(file).expanduser(), function)
    require(not name.endswith(".py"), f"Name the function that builds the model: {name}:FUNCTION.")
    require(
        not os.path.isfile(name),
        f"{name} is a file. Name its architecture as the model, and give it as {option('weights')}.",
    )
    require(not name.lower().endswith(files.SUFFIXES), f"There is no model at {name}.")
    if name.startswith(robustbench_models.PREFIX):
        return lambda _: robustbench_models.by_name(name)
    if name.startswith("cifar-"):
        architectures.check_name(name)
        return lambda _: architectures.by_name(name)
    is_repository = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not os.path.isdir(name)
    if is_repository or any(os.path.isfile(Path(name, file)) for file in (CARD, "config.json")):
        return partial(_from_library, partial(hub.by_name, described=described), name)
    has_prefix = name.startswith(("hf-hub:", "local-dir:", "torchvision:"))
    require(has_prefix or "/" not in name or os.path.isdir(name), f"There is no model at {name}.")

    import timm

    from epsball.models.loading import timm_models, torchvision_models

    if name.startswith("torchvision:"):
        torchvision_models.published_weights(function)
        return partial(_from_library, torchvision_models.by_name, name)
    if os.path.isdir(name):
        require(timm.is_model(name), f"{name} is no folder from train, and no copy of a Hub repository.")
    elif not has_prefix:
        timm_models.check_name(name, aliases)
    return partial(_from_library, timm_models.by_name, name)


def _from_library(build: Callable[[str, StateDict | None], Model], name: str, weights: StateDict | None) -> Model:
    try:
        model = build(name, weights)
    except EpsballError:
        raise
    except Exception as error:  # three libraries and their HTTP clients each raise their own types
        require(not os.path.isdir(name), f"Could not load the folder {name}: {first_line(error)}")
        cure = f"Check the name and the network, or give {option('weights')}."
        raise Unavailable(f"Could not load {name!r}: {first_line(error)}\n{cure}") from error
    model.is_trained = weights is None
    return model


def _from_file(path: Path, function: str, named: bool = True) -> Model:
    model = _wrapped(built_from(path, function, lambda build: build(), named), function)
    model.name = function
    model.origin = f"{path.resolve()}:{function}"
    model.new_heads = []
    return model


def _wrapped(network: Any, name: str) -> Model:
    require(callable(network), f"A model is a name, a module or a function, not a {type(network).__name__}.")
    while isinstance(network, nn.DataParallel) or hasattr(network, "_orig_mod"):  # compiled code would ignore hooks
        network = network.module if isinstance(network, nn.DataParallel) else network._orig_mod
    if isinstance(network, Model):
        return network
    if not isinstance(network, nn.Module):
        return Model(network, name, Preprocessing())
    first = next((module for module in network.modules() if isinstance(module, nn.Conv2d)), None)
    channels = first.in_channels if first is not None and first.in_channels in (1, 3) else None
    patches = getattr(network, "patch_embed", None) or getattr(network, "stem", None)
    model = Model(network, name, Preprocessing(getattr(patches, "img_size", None), channels))
    # These libraries leave normalisation to the caller.
    library = type(network).__module__.partition(".")[0]
    model.normalisation_is_guess = hasattr(network, "pretrained_cfg") or library in ("torchvision", "transformers")
    if hasattr(network, "pretrained_cfg") and getattr(network, "num_classes", None) == 0:
        with suppress(AttributeError):  # the user may have put a head of their own in its place
            model.lacks_head = isinstance(network.get_classifier(), nn.Identity)  # type: ignore[operator]
    return model
