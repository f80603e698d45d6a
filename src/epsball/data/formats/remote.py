"""CIFAR and MNIST, from their official archives: downloaded by name, or given as a path."""

import os
import re
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from filelock import FileLock

from epsball.data.dataset import Dataset
from epsball.data.formats.arrays import from_arrays
from epsball.data.splits import Request, choose
from epsball.runtime.messages import EpsballError, Unavailable, first_line, require

_MNIST_PREFIXES = {"test": "t10k", "train": "train"}
_CIFAR_FILES = {
    "cifar10": ("cifar-10-batches-py", "cifar-10-python.tar.gz"),
    "cifar100": ("cifar-100-python", "cifar-100-python.tar.gz"),
}


def is_remote(name: str | os.PathLike[str]) -> bool:
    """A file or folder comes first, also one that the name only starts with."""
    if not isinstance(name, str) or os.path.exists(name.partition("/")[0]):
        return False
    return _official_name(name) is not None or re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) is not None


def from_official_name(name: str, request: Request) -> Dataset | None:
    official = _official_name(name)
    return _official(official, _cache(), Path(official), request, download=True) if official else None


def from_archive(path: Path, request: Request) -> Dataset | None:
    """If the path is an official archive, its unpacked folder, or a folder that holds either."""
    for name, (folder, archive) in _CIFAR_FILES.items():
        if (unpacked := path if path.name == folder else path / folder).is_dir():
            return _official(name, unpacked.parent, path, request, download=False)
        if (packed := path if path.name == archive else path / archive).is_file():
            _unpack(name, packed)
            return _official(name, _cache(), path, request, download=False)
    for raw in (path, path / "raw", path / "MNIST" / "raw"):
        if any(raw.glob("*-images?idx3-ubyte*")):
            prefixes = {
                split: prefix for split, prefix in _MNIST_PREFIXES.items() if any(raw.glob(f"{prefix}-images*"))
            }
            require(bool(prefixes), f"MNIST's files in {raw} must keep their names, which start with t10k or train.")
            return choose({split: partial(_from_idx, raw, prefix, path) for split, prefix in prefixes.items()}, request)
    return None


def _official_name(name: str) -> str | None:
    plain = re.sub(r"[\s_-]", "", name.lower())
    return plain if plain in ("mnist", *_CIFAR_FILES) else None


def _cache() -> Path:
    return Path(os.environ.get("EPSBALL_DATA", Path(torch.hub.get_dir()).parent / "datasets"))


def _cache_lock() -> FileLock:
    """The processes of a distributed job all ask for the same data at once."""
    _cache().mkdir(parents=True, exist_ok=True)
    return FileLock(_cache() / ".lock")


def _unpack(name: str, archive: Path) -> None:
    from torchvision import datasets

    is_whole = datasets.utils.check_integrity(archive, getattr(datasets, name.upper()).tgz_md5)
    require(is_whole, f"{archive} is not the official archive, or is cut short. Download it again.")
    folder = _CIFAR_FILES[name][0]
    with _cache_lock(), tempfile.TemporaryDirectory(dir=_cache()) as scratch:
        if not (_cache() / folder).is_dir():
            datasets.utils.extract_archive(archive, scratch)
            Path(scratch, folder).rename(_cache() / folder)


def _official(name: str, root: Path, path: Path, request: Request, download: bool) -> Dataset:
    """torchvision unpickles CIFAR's files only if their checksums are the official ones."""
    from torchvision import datasets

    def open_split(train: bool) -> Dataset:
        try:
            with _cache_lock() if download else nullcontext():
                loaded = getattr(datasets, name.upper())(root, train=train, download=download)
        except (RuntimeError, OSError) as error:
            require(download, f"{path} does not hold the official files of {name}. Download them again.")
            raise Unavailable(
                f"Could not download {name}: {first_line(error)}\nCheck the network, or give the path of its archive."
            ) from error
        return replace(from_arrays(loaded.data, loaded.targets, path), label_base=0, class_names=loaded.classes)

    return choose({"test": partial(open_split, train=False), "train": partial(open_split, train=True)}, request)


def _from_idx(folder: Path, prefix: str, path: Path) -> Dataset:
    from torchvision.datasets import mnist, utils

    def read(kind: str, parse: Callable[[str], torch.Tensor]) -> torch.Tensor:
        try:
            file = min(one for one in folder.glob(f"{prefix}-{kind}?idx?-ubyte*") if one.is_file())
            with tempfile.TemporaryDirectory() as scratch:
                if file.suffix == ".gz":
                    utils.extract_archive(file, scratch)
                return parse(str(Path(scratch, file.stem) if file.suffix == ".gz" else file))
        except (OSError, ValueError, EOFError, AssertionError, RuntimeError, KeyError, TypeError) as error:
            raise EpsballError(
                f"The {prefix} {kind} in {folder} are missing or damaged. Download them again."
            ) from error

    data = from_arrays(read("images", mnist.read_image_file), read("labels", mnist.read_label_file), path)
    return replace(data, label_base=0)
