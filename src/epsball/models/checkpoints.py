"""Reading weight files without running anything in them."""

import argparse
import re
from collections.abc import Mapping
from pathlib import Path, PosixPath
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from epsball.messages import EpsballError, first_line, require, some_of

State = dict[str, Tensor]

_CONTAINERS = ("state_dict", "model_state_dict", "model", "net", "weights")
# Training scripts store their options and their best accuracy beside the weights.
_NUMBER = np.float64(0).__reduce__()[0]
_HARMLESS: list[Any] = [argparse.Namespace, PosixPath, np.dtype, _NUMBER, (_NUMBER, "numpy.core.multiarray.scalar")]
_HARMLESS += [type(np.dtype(kind)) for kind in ("float32", "float64", "int32", "int64")]
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")


def read_weights(path: Path) -> State:
    require(path.is_file(), f"There is no weights file at {path}.")
    try:
        with torch.serialization.safe_globals(_HARMLESS):
            saved: Any = (
                load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
            )
    except Exception as error:  # each format and each kind of damage raises its own type
        raise EpsballError(
            f"{path} is not a complete file of weights. It may be cut short, a web page, or a pickled model, which "
            "is never run. Download it again, or save the model's state_dict()."
        ) from error
    while isinstance(saved, Mapping) and (inner := [k for k in _CONTAINERS if isinstance(saved.get(k), Mapping)]):
        saved = saved[inner[0]]
    weights = {str(k): v for k, v in saved.items() if isinstance(v, Tensor)} if isinstance(saved, Mapping) else {}
    require(bool(weights), f"{path} holds no state_dict, at its top or under one of {some_of(_CONTAINERS)}.")
    return weights


def load_weights(network: nn.Module, weights: State, path: Path) -> None:
    """Every weight of the network must be in the file, and every weight in the file must be used."""
    own_names = {_WRAPPERS.sub("", name): name for name in network.state_dict()}
    renamed = {own_names.get(_WRAPPERS.sub("", name), name): value for name, value in weights.items()}
    missing = [name for name in own_names.values() if name not in renamed and "num_batches_tracked" not in name]
    unused = [name for name in renamed if name not in own_names.values()]
    require(not missing, f"{path} does not fit this model: it lacks {some_of(missing)}.")
    require(not unused, f"{path} does not fit this model, which has no place for {some_of(unused)}.")
    try:
        network.load_state_dict(renamed, strict=False)
    except RuntimeError as error:
        detail = first_line(RuntimeError(str(error).partition("\n")[2]))
        raise EpsballError(f"{path} does not fit this model: {detail}") from error


def class_count(template: nn.Module, weights: State) -> int | None:
    """How many classes the saved weights give the template's last layer."""
    last = [name for name, parameter in template.named_parameters() if parameter.ndim > 1][-1]
    return next((len(value) for name, value in weights.items() if _WRAPPERS.sub("", name) == last), None)
