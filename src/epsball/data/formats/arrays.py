"""NumPy's .npz and .npy files."""

import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from epsball.core.threats import LEVELS
from epsball.data.dataset import Dataset, Label, numbered, whole_numbers
from epsball.data.formats.folders import entries_of
from epsball.data.sources import Pictures, Tensors, checked_images
from epsball.data.splits import KINDS, UNSPLIT, Request, choose, choose_files, kind_of, split_name
from epsball.runtime.messages import EpsballError, first_line, note, option, require, some_of

MOST_BYTES = 2**34

Array = np.ndarray[Any, Any]

_IMAGE_KEYS = ("images", "image", "imgs", "img", "x", "data", "arr_0")
_LABEL_KEYS = ("labels", "label", "y", "targets", "target", "arr_1")


def from_npz(path: Path, request: Request) -> Dataset:
    """Arrays such as images and labels, x and y, or x_test and y_test."""
    with _reading(path), zipfile.ZipFile(path) as archive:
        sizes = {entry.filename.removesuffix(".npy"): entry.file_size for entry in archive.infolist()}
    splits = _by_split(list(sizes))
    label_keys = {split: _find(arrays, _LABEL_KEYS, request.label_column) for split, arrays in splits.items()}

    def load(key: str) -> Array:
        with _reading(path, sizes[key]), np.load(path, allow_pickle=False) as file:
            return np.asarray(file[key])

    def open_split(split: str) -> Dataset:
        keys = list(splits[split].values())
        images = _find(splits[split], _IMAGE_KEYS, request.image_column)
        labels = label_keys[split]
        require(
            bool(images and labels) or (len(keys) == 1 and not request.label_column),
            f"{path} has the arrays {list(sizes)}. Name two of them 'images' and 'labels', or choose them with "
            f"{option('image_column')} and {option('label_column')}.",
        )
        data = from_arrays(load(images or keys[0]), load(labels) if labels else None, path)
        return _among(data, [partial(load, key) for key in label_keys.values() if key and key != labels])

    return choose({split: partial(open_split, split) for split in splits}, request)


def from_npy(path: Path, labels: Path | None, request: Request) -> Dataset:
    """The labels are in a file of their own, such as y_test.npy beside x_test.npy."""
    neighbours = [file for file in entries_of(path.parent, "*.npy") if _holds_labels(file) and file != path]
    same_split = [file for file in neighbours if kind_of(file.stem) == kind_of(path.stem)]
    if labels is None and request.reads_label_files and same_split:
        labels, *rivals = [file for file in same_split if _rest(file) == _rest(path)] or same_split
        require(
            not rivals,
            f"The labels of {path} could be {some_of(map(str, [labels, *rivals]))}. Give {option('labels')}.",
        )
        note(f"The labels are read from {labels.name}.")
    data = from_arrays(_load_npy(path), _load_npy(labels) if labels else None, path)
    others = [file for file in neighbours if labels and file != labels and _rest(file) == _rest(labels)]
    return _among(data, [partial(_load_npy, file) for file in others])


def from_folder(folder: Path, request: Request) -> Dataset | None:
    """For a folder that has no image files."""
    files = [file for file in entries_of(folder, "*.np[yz]") if file.suffix == ".npz" or not _holds_labels(file)]

    def read(found: list[Path], inner: Request) -> Dataset:
        file, *rivals = (folder / name for name in found)
        require(not rivals, f"{folder} holds {some_of(map(str, found))}. Give one of them.")
        return from_npz(file, inner) if file.suffix == ".npz" else from_npy(file, None, inner)

    return choose_files([file.relative_to(folder) for file in files], read, request)


def _parts(file: Path) -> list[str]:
    return re.findall(r"[a-z]+|\d+", split_name(file.stem))


def _holds_labels(file: Path) -> bool:
    return any(part in _LABEL_KEYS for part in _parts(file))


def _rest(file: Path) -> list[str]:
    """What its name says besides the role and the split."""
    return [part for part in _parts(file) if part not in (*_IMAGE_KEYS, *_LABEL_KEYS, *KINDS)]


def _load_npy(path: Path) -> Array:
    with _reading(path, path.stat().st_size if path.is_file() else 0), path.open("rb") as file:
        return np.asarray(np.lib.format.read_array(file, allow_pickle=False))


@contextmanager
def _reading(path: Path, size: int = 0) -> Iterator[None]:
    require(size <= MOST_BYTES, f"{path} unpacks to {size:,} bytes, and the limit is {MOST_BYTES:,}. Use Parquet.")
    try:
        yield
    except (OSError, ValueError, TypeError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise EpsballError(f"Cannot read {path} as plain arrays from numpy: {first_line(error)}") from error


def _among(data: Dataset, others: Sequence[Callable[[], Array]]) -> Dataset:
    """With the labels of the other splits, which are read without their images."""
    found: set[Label] = set()
    for load in others:
        with suppress(EpsballError):
            found.update(_classes(labels := load(), len(labels), Path()))
    data = replace(data, other_labels=lambda: found)
    return replace(data, label_base=data.known_base())


def _find(arrays: dict[str, str], usual: Sequence[str], named: str | None) -> str | None:
    if named in arrays.values():
        return named
    return next((arrays[key] for key in ([named.lower()] if named else usual) if key in arrays), None)


def from_arrays(images: Any, labels: Any, path: Path) -> Dataset:
    pixels = channels_first(images, f"The images in {path}", batched=True)
    count = len(pixels)
    require(count > 0, f"There are no images in {path}.")
    source = Pictures(pixels) if pixels.dtype == torch.uint8 else Tensors(checked_images(pixels))
    classes = None if labels is None else _classes(np.asarray(labels), count, path)
    base = None if classes and 0 not in classes else 0
    return Dataset(source, numbered(count), range(count), classes, label_base=base, path=path)


def channels_first(images: Any, what: str, batched: bool) -> torch.Tensor:
    """[N, C, H, W] from either channel order or from none, and as uint8 where that loses nothing."""
    if isinstance(images, np.ndarray):
        require(images.dtype.kind in "buif", f"{what} are not numbers.")
        images = torch.from_numpy(images.astype(images.dtype.newbyteorder("="), order="C", copy=not batched))
    shape = tuple(images.shape)
    pixels: torch.Tensor = (images if batched else images[None]).detach().cpu()
    require(pixels.ndim in (3, 4), f"{what} have shape {shape}, which is not that of pictures. Reshape them.")
    pixels = pixels[:, None] if pixels.ndim == 3 else pixels
    first, last = (pixels.shape[axis] in (1, 3) for axis in (1, 3))
    require(first or last, f"{what} have shape {shape}, with no axis of 1 or 3 channels.")
    require(not (first and last), f"{what} have shape {shape}, so it is not clear which axis has the channels.")
    pixels = pixels.permute(0, 3, 1, 2) if last else pixels
    if pixels.dtype == torch.uint8 or pixels.numel() == 0:
        return pixels
    levels = pixels.float() * LEVELS if pixels.is_floating_point() else pixels.float()
    whole = bool(((levels - levels.round().clamp_(0, LEVELS)).abs() < 1e-3).all())
    require(whole or pixels.is_floating_point(), f"{what} are whole numbers beyond 0 to 255. Scale them to [0, 1].")
    return levels.round_().byte() if whole else pixels.float()


def _classes(labels: Array, count: int, path: Path) -> list[Label]:
    if labels.dtype.kind in "US" and labels.size == count:
        return list(labels.astype(str).ravel().tolist())
    if labels.ndim == 2 and labels.shape[1] > 1 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)  # one-hot
    require(labels.dtype.kind in "buif", f"There are {count} images in {path}, and {labels.size} labels.")
    return list(whole_numbers(labels.astype(float), count, f"labels in {path}"))


def _by_split(keys: list[str]) -> dict[str, dict[str, str]]:
    """For each split, its arrays by their names without the split's."""
    splits: dict[str, dict[str, str]] = {}
    for key in keys:
        words = split_name(key).split("_")
        split = next((word for word in words if word in KINDS), UNSPLIT)
        splits.setdefault(split, {})["_".join(word for word in words if word != split)] = key
    return splits
