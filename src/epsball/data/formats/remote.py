"""Data that has a name: CIFAR and MNIST from their official archives, or a repository on the Hub."""

import os
import re
import shutil
import tempfile
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from epsball.data.dataset import Dataset
from epsball.data.formats.arrays import from_arrays
from epsball.data.formats.hub import from_hub
from epsball.data.request import Request
from epsball.data.splits import choose
from epsball.runtime.messages import EpsballError, Unavailable, first_line, require

_CLASSES = {"cifar10": "CIFAR10", "cifar100": "CIFAR100", "mnist": "MNIST"}
_CIFAR_FILES = {
    "cifar10": ("cifar-10-batches-py", "cifar-10-python.tar.gz"),
    "cifar100": ("cifar-100-python", "cifar-100-python.tar.gz"),
}


def is_remote(name: str | os.PathLike[str]) -> bool:
    """A file or folder comes first, also one that the name only starts with."""
    if not isinstance(name, str) or os.path.exists(name.partition("/")[0]):
        return False
    return _official_name(name) is not None or re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) is not None


def from_remote(name: str, request: Request) -> Dataset:
    if official := _official_name(name):
        return _official(official, _cache(), Path(official), request, download=True)
    return from_hub(name, request)


def from_archive(path: Path, request: Request) -> Dataset | None:
    """If the path is an official archive, its unpacked folder, or a folder that holds either."""
    for name, (folder, archive) in _CIFAR_FILES.items():
        if unpacked := next((one for one in (path, path / folder) if one.name == folder and one.is_dir()), None):
            return _official(name, unpacked.parent, path, request, download=False)
        if packed := next((one for one in (path, path / archive) if one.name == archive and one.is_file()), None):
            _unpack(name, packed)
            return _official(name, _cache(), path, request, download=False)
    raw = next(
        (one for one in (path, path / "raw", path / "MNIST" / "raw") if any(one.glob("*-images?idx3-ubyte*"))), None
    )
    if raw is None:
        return None
    prefixes = {name: one for name, one in (("test", "t10k"), ("train", "train")) if any(raw.glob(f"{one}-images*"))}
    require(bool(prefixes), f"MNIST's files in {raw} must keep their names, which start with t10k or train.")
    return choose({name: partial(_from_idx, raw, prefix, path) for name, prefix in prefixes.items()}, request)


def _official_name(name: str) -> str | None:
    plain = re.sub(r"[\s_-]", "", name.lower())
    return plain if plain in _CLASSES else None


def _cache() -> Path:
    import torch

    return Path(os.environ.get("EPSBALL_DATA", Path(torch.hub.get_dir()).parent / "datasets"))


def _cache_lock() -> FileLock:
    """The processes of a team all ask for the same data at once."""
    _cache().mkdir(parents=True, exist_ok=True)
    return FileLock(_cache() / ".lock")


def _torchvision(name: str) -> Any:
    import torchvision

    return getattr(torchvision.datasets, _CLASSES[name])


def _unpack(name: str, archive: Path) -> None:
    from torchvision.datasets import utils

    whole = utils.check_integrity(archive, _torchvision(name).tgz_md5)
    require(whole, f"{archive} is not the official archive, or is cut short. Download it again.")
    with _cache_lock(), tempfile.TemporaryDirectory(dir=_cache()) as scratch:
        if not (_cache() / _CIFAR_FILES[name][0]).is_dir():
            utils.extract_archive(archive, scratch)
            shutil.move(Path(scratch, _CIFAR_FILES[name][0]), _cache())


def _official(name: str, root: Path, path: Path, request: Request, download: bool) -> Dataset:
    splits = {
        split: partial(_official_split, name, root, path, split == "train", download) for split in ("test", "train")
    }
    return choose(splits, request)


def _official_split(name: str, root: Path, path: Path, train: bool, download: bool) -> Dataset:
    """torchvision unpickles CIFAR's files only if their checksums are the official ones."""
    try:
        with _cache_lock() if download else nullcontext():
            loaded = _torchvision(name)(root, train=train, download=download)
    except (RuntimeError, OSError) as error:
        if not download:
            raise EpsballError(f"{path} does not hold the official files of {name}. Download them again.") from error
        raise Unavailable(
            f"Could not download {name}: {first_line(error)}\nCheck the network, or give the path of its archive."
        ) from error
    data = from_arrays(loaded.data, loaded.targets, path)
    return replace(data, label_base=0, class_names=loaded.classes)


def _from_idx(folder: Path, prefix: str, path: Path) -> Dataset:
    from torchvision.datasets import mnist, utils

    arrays = []
    for kind, read in (("images?idx3", mnist.read_image_file), ("labels?idx1", mnist.read_label_file)):
        try:
            file = min(one for one in folder.glob(f"{prefix}-{kind}-ubyte*") if one.is_file())
            with tempfile.TemporaryDirectory() as scratch:
                if file.suffix == ".gz":
                    utils.extract_archive(file, scratch)
                arrays.append(read(str(Path(scratch, file.stem) if file.suffix == ".gz" else file)))
        except (OSError, ValueError, EOFError, AssertionError, RuntimeError, KeyError, TypeError) as error:
            raise EpsballError(
                f"The {prefix} {kind[:6]} in {folder} are missing or damaged. Download them again."
            ) from error
    return replace(from_arrays(arrays[0], arrays[1], path), label_base=0)
