"""Reading weight files without running anything in them."""

import argparse
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from epsball.runtime.messages import EpsballError, first_line, note, require, some_of

StateDict = dict[str, Tensor]

_CONTAINERS = ("state_dict", "model_state_dict", "model", "net", "weights")
_DEEPEST = 4


def read_weights(path: Path) -> StateDict:
    require(path.is_file(), f"There is no weights file at {path}.")
    try:
        with torch.serialization.safe_globals(_plain_data()):
            saved = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # each format and each kind of damage raises its own type
        raise EpsballError(f"{path} {_why_unreadable(path, error)}") from error
    require(isinstance(saved, Mapping), f"{path} holds a {type(saved).__name__}. Save the model's state_dict().")
    found = dict(_state_dicts(saved, ()))
    require(bool(found), f"{path} holds no state_dict. Its keys are {some_of(saved, 10)}.")
    sizes = {place: sum(value.numel() for value in state.values()) for place, state in found.items()}
    usual = _usual_place(saved)
    chosen = usual if usual and usual in found else max(sizes, key=sizes.__getitem__)
    copies = {".".join(place): state for place, state in found.items() if sizes[place] == sizes[chosen]}
    return one_of(copies, path, ".".join(chosen) if chosen == usual else None)


def one_of(copies: dict[str, StateDict], path: Path, usual: str | None) -> StateDict:
    """The weights to use, where a file holds a network more than once. Its plain weights go before their average."""
    plain = [name for name in copies if not any(word in name.lower() for word in ("ema", "swa", "avg", "averag"))]
    chosen = usual if usual in copies else (plain or list(copies))[0]
    others = [name for name, state in copies.items() if not _same(state, copies[chosen])]
    require(
        usual in copies or not set(others) & set(plain),
        f"{path} holds different networks, under {some_of(copies)}. Save the one that you mean in a file of its own.",
    )
    if others:
        note(
            f"{path} also holds other weights, under {some_of(others)}, and those under {chosen!r} are used. "
            "To use the others, save them in a file of their own."
        )
    return copies[chosen]


def _same(first: StateDict, second: StateDict) -> bool:
    return first is second or (len(first) == len(second) and all(map(torch.equal, first.values(), second.values())))


def _usual_place(saved: Mapping[Any, Any]) -> tuple[str, ...]:
    place: tuple[str, ...] = ()
    while len(place) < _DEEPEST and (inner := [key for key in _CONTAINERS if isinstance(saved.get(key), Mapping)]):
        saved = saved[inner[0]]
        place += (inner[0],)
    return place


def _state_dicts(saved: Mapping[Any, Any], place: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], StateDict]]:
    """Every mapping that holds weights, with the keys that lead to it."""
    tensors = {str(key): value for key, value in saved.items() if isinstance(value, Tensor)}
    arrays = {str(key): value for key, value in saved.items() if isinstance(value, np.ndarray)}
    with suppress(TypeError):  # arrays of text are no weights
        if state := tensors or {key: torch.tensor(array) for key, array in arrays.items()}:
            yield place, state
    for key, value in saved.items():
        # An optimiser's state, which is as large as the weights, is keyed by number.
        if isinstance(key, str) and isinstance(value, Mapping) and len(place) < _DEEPEST:
            yield from _state_dicts(value, (*place, key))


def _plain_data() -> list[Any]:
    """What training scripts store beside the weights: options, paths, scores and random states."""
    makers: list[Any] = [np.float64(0).__reduce__()[0], np.empty(0).__reduce__()[0]]
    paths = [f"pathlib{module}.{system}Path" for module in ("", "._local") for system in ("Posix", "Windows")]
    option_dicts = (
        "pytorch_lightning.utilities.parsing.AttributeDict",
        "lightning.pytorch.utilities.parsing.AttributeDict",
        "lightning_fabric.utilities.data.AttributeDict",
        "lightning.fabric.utilities.data.AttributeDict",
        "easydict.EasyDict",
    )
    return [
        argparse.Namespace,
        *((PurePath, name) for name in paths),
        np.ndarray,
        np.dtype,
        *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdSU"},
        *((maker, f"numpy.{core}.multiarray.{maker.__name__}") for maker in makers for core in ("core", "_core")),
        *((OrderedDict, name) for name in option_dicts),
    ]


def _why_unreadable(path: Path, error: Exception) -> str:
    if isinstance(error, PermissionError):
        return f"cannot be read: {error.strerror}."
    with path.open("rb") as file:
        start = file.read(64).lstrip()
    if start.startswith(b"version https://git-lfs"):
        return "is only a Git LFS pointer to the weights. Fetch them with `git lfs pull`."
    if start[:9].lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        return "is a web page, and no file of weights. Download the file itself."
    if "TorchScript" in str(error):
        return "is a TorchScript program, which is never run. If you trust it, torch.jit.load it in a Python file."
    if start.startswith(pickle.PROTO) and "not in the zipfile format" in str(error):
        return (
            "is in the format of PyTorch before 1.6, which this version of torch cannot read safely. If you trust the "
            "file, open it with torch.load(..., weights_only=False), and save it again."
        )
    if "GLOBAL" in str(error) or "Unsupported operand" in str(error):
        return (
            f"holds pickled objects{_classes_in(path)}, and pickled code is never run. If you trust the file, open it "
            "with torch.load(..., weights_only=False), and save only the state_dict."
        )
    return (
        f"is not a complete file of weights ({first_line(error)[:120]}). It may be cut short, or neither PyTorch's "
        "format nor safetensors. Download it again, or save the model's state_dict()."
    )


def _classes_in(path: Path) -> str:
    with suppress(Exception), torch.serialization.safe_globals(_plain_data()):  # torch lists them only in a zip file
        if zipfile.is_zipfile(path):
            return f" ({some_of(sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path)), 3)})"
    return ""
