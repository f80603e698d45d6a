"""Model files that need no Python code: ONNX, `torch.export` and TorchScript."""

import os
import zipfile
from pathlib import Path

import torch

from epsball.models.loading import trained
from epsball.models.model import Model
from epsball.models.shipped.exported import ExportedNetwork, NeedsTrust
from epsball.models.shipped.network import Shipped
from epsball.models.shipped.onnx_files import OnnxNetwork
from epsball.models.shipped.scripted import ScriptedNetwork
from epsball.runtime.messages import EpsballError, first_line, option, require

SUFFIXES = (".onnx", ".pt2")


def is_model_file(name: str | os.PathLike[str]) -> bool:
    """A TorchScript file has the suffixes of a checkpoint, so it is known by its contents."""
    path = Path(os.path.expanduser(name))
    return os.path.isfile(path) and (path.suffix.lower() in SUFFIXES or _is_torchscript(path))


def by_path(path: Path, is_trusted: bool) -> Model:
    try:
        network = _network(path, is_trusted)
    except NeedsTrust as error:
        cure = f"If you trust where it came from, give {option('trust', True)}."
        raise EpsballError(f"Opening {path} could run code that came with it. {error} {cure}") from None
    except EpsballError as error:
        raise EpsballError(f"Could not load {path}. {error}") from error
    except (zipfile.BadZipFile, RuntimeError, LookupError, ValueError, TypeError) as error:
        raise EpsballError(f"Could not load {path}, which may be damaged: {first_line(error)}") from error
    model = Model(network.eval(), path.name, network.input_format.preprocessing)
    model.version = network.version
    model.is_trained = True
    model.normalisation_is_guess = not takes_levels(model) and network.description is None
    if (about := network.description) is not None:
        require(about["format_version"] <= trained.FORMAT_VERSION, f"{path} is from a newer epsball. Upgrade it.")
        model.preprocessing = trained.framing_in(about, path)
        model.class_names = about["class_names"] and tuple(about["class_names"])
    return model


def takes_levels(model: Model) -> bool:
    return isinstance(model.network, Shipped) and model.network.input_format.dtype == torch.uint8


def _network(path: Path, is_trusted: bool) -> Shipped:
    if _is_torchscript(path):
        return ScriptedNetwork(path, is_trusted)
    return OnnxNetwork(path) if path.suffix.lower() == ".onnx" else ExportedNetwork(path, is_trusted)


def _is_torchscript(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.partition("/")[2] == "constants.pkl" for name in archive.namelist())
