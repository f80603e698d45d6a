"""Data that has a name: CIFAR and MNIST from their official archives, and Parquet on the Hugging Face Hub."""

import os
import re
import shutil
import tempfile
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from epsball.data.arrays import from_arrays
from epsball.data.dataset import Dataset
from epsball.data.parquet import from_parquet
from epsball.data.splits import SPLITS, by_split, choose_split
from epsball.messages import EpsballError, Unavailable, first_line, require, some_of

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


def from_remote(name: str, split: str | None, preferred: str) -> Dataset:
    if official := _official_name(name):
        return _official(official, _cache(), Path(official), split, preferred, download=True)
    return _from_hub(name, split, preferred)


def from_archive(path: Path, split: str | None, preferred: str) -> Dataset | None:
    """If the path is an official archive, its unpacked folder, or a folder that holds either."""
    for name, (folder, archive) in _CIFAR_FILES.items():
        if unpacked := next((one for one in (path, path / folder) if one.name == folder and one.is_dir()), None):
            return _official(name, unpacked.parent, path, split, preferred, download=False)
        if packed := next((one for one in (path, path / archive) if one.name == archive and one.is_file()), None):
            _unpack(name, packed)
            return _official(name, _cache(), path, split, preferred, download=False)
    raw = next(
        (one for one in (path, path / "raw", path / "MNIST" / "raw") if any(one.glob("*-images?idx3-ubyte*"))), None
    )
    return None if raw is None else _from_idx(raw, path, split, preferred)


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


def _official(name: str, root: Path, path: Path, split: str | None, preferred: str, download: bool) -> Dataset:
    """torchvision unpickles CIFAR's files only if their checksums are the official ones."""
    train = choose_split({"test": False, "train": True}, split, preferred)
    try:
        with _cache_lock() if download else nullcontext():
            loaded = _torchvision(name)(root, train=train, download=download)
    except (RuntimeError, OSError) as error:
        if not download:
            raise EpsballError(f"{path} does not hold the official files of {name}. Download them again.") from error
        raise Unavailable(
            f"Could not download {name}: {first_line(error)}\nCheck the network, or give the path of its archive."
        ) from error
    data = replace(from_arrays(loaded.data, loaded.targets, path), label_base=0, class_names=loaded.classes)
    return replace(data, test=(lambda: _official(name, root, path, "test", "test", download)) if train else None)


def _from_idx(folder: Path, path: Path, split: str | None, preferred: str) -> Dataset:
    from torchvision.datasets import mnist, utils

    prefixes = {name: one for name, one in (("test", "t10k"), ("train", "train")) if any(folder.glob(f"{one}-images*"))}
    require(bool(prefixes), f"MNIST's files in {folder} must keep their names, which start with t10k or train.")
    prefix, arrays = choose_split(prefixes, split, preferred), []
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
    tested = prefix == "train" and "test" in prefixes
    data = replace(from_arrays(arrays[0], arrays[1], path), label_base=0)
    return replace(data, test=(lambda: _from_idx(folder, path, "test", "test")) if tested else None)


def _from_hub(name: str, split: str | None, preferred: str) -> Dataset:
    """Only the split in use is downloaded."""
    from huggingface_hub import snapshot_download

    for wanted in [split.lower()] if split else dict.fromkeys([preferred, *SPLITS]):
        try:
            folder = Path(snapshot_download(name, repo_type="dataset", allow_patterns=f"*{wanted}*.parquet"))
        except Exception as error:  # the Hub's client and its HTTP library each raise their own types
            raise Unavailable(
                f"There is no file or folder at {name}, and no such data set came from the Hub: {first_line(error)}\n"
                "Check the name and the network."
            ) from error
        if files := by_split(sorted(folder.rglob("*.parquet")), wanted).get(wanted):
            parts = sorted({file.parent.relative_to(folder).as_posix() for file in files})
            require(len(parts) == 1, f"{name} has the parts {some_of(parts)}. Give one as a folder, in {folder}.")
            data = replace(from_parquet(files), path=Path(name))
            labelled = data.labels is not None or split or wanted == "train"  # a test split may withhold its labels
            if labelled:
                return replace(
                    data,
                    test=(lambda: _from_hub(name, None, "test")) if wanted == "train" and _has_test(name) else None,
                )
    raise EpsballError(f"{name} has no Parquet files{f' for the split {split!r}' if split else ' with labels'}.")


def _has_test(name: str) -> bool:
    from huggingface_hub import snapshot_download

    patterns = [f"*{split}*.parquet" for split in SPLITS if split != "train"]
    files = sorted(Path(snapshot_download(name, repo_type="dataset", allow_patterns=patterns)).rglob("*.parquet"))
    return bool(set(by_split(files, None)) - {"train", "other"})
