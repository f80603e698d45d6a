"""NumPy's .npz and .npy files."""

import re
import zipfile
import zlib
from collections import defaultdict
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
from epsball.data.formats.folders import is_clutter
from epsball.data.request import Request
from epsball.data.sources import Pictures, Tensors
from epsball.data.splits import KINDS, UNSPLIT, choose, kind_of, split_name
from epsball.runtime.messages import EpsballError, first_line, note, require, some_of

MOST_BYTES = 2**34

Array = np.ndarray[Any, Any]

_IMAGE_KEYS = ("images", "image", "imgs", "img", "x", "data", "arr_0")
_LABEL_KEYS = ("labels", "label", "y", "targets", "target", "arr_1")


def from_npz(path: Path, request: Request) -> Dataset:
    """Arrays such as images and labels, x and y, or x_test and y_test."""
    with _reading(path), np.load(path, allow_pickle=False) as file:
        keys = file.files
        sizes = {entry.filename.removesuffix(".npy"): entry.file_size for entry in file.zip.infolist()}

    def load(key: str) -> Array:
        _require_fits(path, sizes[key])
        with _reading(path), np.load(path, allow_pickle=False) as file:
            return np.asarray(file[key])

    splits = _by_split(keys)
    label_keys = {split: _find(arrays, _LABEL_KEYS, request.label_column) for split, arrays in splits.items()}

    def open_split(split: str) -> Dataset:
        arrays, labels = splits[split], label_keys[split]
        images = _find(arrays, _IMAGE_KEYS, request.image_column) or (
            next(iter(arrays.values())) if len(arrays) == 1 else None
        )
        if images is None or (labels is None and (len(arrays) > 1 or request.label_column)):
            raise EpsballError(
                f"{path} has the arrays {keys}. Name two of them 'images' and 'labels', or choose them with "
                "--image-column and --label-column."
            )
        others = [key for key in label_keys.values() if key not in (None, labels)]
        data = from_arrays(load(images), None if labels is None else load(labels), path)
        return _among(data, [partial(load, str(key)) for key in others])

    return choose({split: partial(open_split, split) for split in splits}, request)


def from_npy(path: Path, labels: Path | None, request: Request) -> Dataset:
    """The labels are in a file of their own, such as y_test.npy beside x_test.npy."""
    neighbours = [file for file in npy_files(path.parent) if _holds_labels(file) and file != path]
    if labels is None and request.reads_label_files:
        fitting = [file for file in neighbours if kind_of(file.stem) == kind_of(path.stem)]
        fitting = [file for file in fitting if _rest(file) == _rest(path)] or fitting
        require(len(fitting) < 2, f"The labels of {path} could be {some_of(map(str, fitting))}. Give --labels.")
        for labels in fitting:
            note(f"The labels are read from {labels.name}.")
    data = from_arrays(_load_npy(path), None if labels is None else _load_npy(labels), path)
    others = [file for file in neighbours if labels and file != labels and _rest(file) == _rest(labels)]
    return _among(data, [partial(_load_npy, file) for file in others])


def from_array_folder(folder: Path, request: Request) -> Dataset | None:
    """For a folder that has no image files."""
    files = [file for file in npy_files(folder) if not _holds_labels(file)]
    files += [file for file in sorted(folder.glob("*.npz")) if not is_clutter(file.name)]
    splits = defaultdict(list)
    for file in files:
        splits[kind_of(file.stem) or UNSPLIT].append(file)

    def open_split(found: list[Path], inner: Request) -> Dataset:
        require(len(found) == 1, f"{folder} holds {some_of(file.name for file in found)}. Give one of them.")
        return from_npz(found[0], inner) if found[0].suffix == ".npz" else from_npy(found[0], None, inner)

    if set(splits) <= {UNSPLIT}:
        return open_split(files, request) if files else None
    inner = replace(request, split=None)
    return choose({split: partial(open_split, found, inner) for split, found in splits.items()}, request)


def npy_files(folder: Path) -> list[Path]:
    return [file for file in sorted(folder.glob("*.npy")) if not is_clutter(file.name)]


def _parts(file: Path) -> list[str]:
    return re.findall(r"[a-z]+|\d+", split_name(file.stem))


def _holds_labels(file: Path) -> bool:
    return any(part in _LABEL_KEYS for part in _parts(file))


def _rest(file: Path) -> list[str]:
    """What its name says besides the role and the split."""
    return [part for part in _parts(file) if part not in (*_IMAGE_KEYS, *_LABEL_KEYS, *KINDS)]


def _load_npy(path: Path) -> Array:
    with _reading(path):
        _require_fits(path, path.stat().st_size)
        with path.open("rb") as file:
            return np.asarray(np.lib.format.read_array(file, allow_pickle=False))


def _require_fits(path: Path, size: int) -> None:
    require(size <= MOST_BYTES, f"{path} unpacks to {size:,} bytes, and the limit is {MOST_BYTES:,}. Use Parquet.")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except EpsballError:
        raise
    except (OSError, ValueError, TypeError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise EpsballError(f"Cannot read {path} as plain arrays from numpy: {first_line(error)}") from error


def _among(data: Dataset, others: Sequence[Callable[[], Array]]) -> Dataset:
    """With the labels of the other splits, which are read without their images."""
    if data.labels is None:
        return data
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
    require(len(pixels) > 0, f"There are no images in {path}.")
    checked = Tensors(pixels)
    source = Pictures(pixels) if pixels.dtype == torch.uint8 else checked
    if labels is None:
        return Dataset(source, numbered(len(pixels)), range(len(pixels)), path=path)
    classes = _classes(np.asarray(labels), len(pixels), path)
    return Dataset(
        source, numbered(len(pixels)), range(len(pixels)), classes, path=path, label_base=0 if 0 in classes else None
    )


def channels_first(images: Any, what: str, batched: bool) -> torch.Tensor:
    """[N, C, H, W] from either channel order or from none, and as uint8 where that loses nothing."""
    if isinstance(images, np.ndarray):
        require(images.dtype.kind in "buif", f"{what} are not numbers.")
        images = torch.from_numpy(images.astype(images.dtype.newbyteorder("="), order="C", copy=not batched))
    shape, pixels = tuple(images.shape), (images if batched else images[None]).detach().cpu()
    require(pixels.ndim in (3, 4), f"{what} have shape {shape}, which is not that of pictures. Reshape them.")
    pixels = pixels[:, None] if pixels.ndim == 3 else pixels
    first, last = (pixels.shape[axis] in (1, 3) for axis in (1, 3))
    require(first or last, f"{what} have shape {shape}, with no axis of 1 or 3 channels.")
    require(not (first and last), f"{what} have shape {shape}, so it is not clear which axis has the channels.")
    pixels = pixels.permute(0, 3, 1, 2) if last else pixels
    if pixels.dtype == torch.uint8 or pixels.numel() == 0:
        return pixels  # type: ignore[no-any-return]
    levels = pixels.float() * LEVELS if pixels.is_floating_point() else pixels.float()
    whole = bool(((levels - levels.round().clamp_(0, LEVELS)).abs() < 1e-3).all())
    require(whole or pixels.is_floating_point(), f"{what} are whole numbers beyond 0 to 255. Scale them to [0, 1].")
    return levels.round_().byte() if whole else pixels.float()  # type: ignore[no-any-return]


def _classes(labels: Array, count: int, path: Path) -> list[Label]:
    if labels.dtype.kind in "US" and labels.size == count:
        return list(labels.astype(str).ravel().tolist())
    if labels.ndim == 2 and labels.shape[1] > 1 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)  # one-hot
    require(labels.dtype.kind in "buif", f"There are {count} images in {path}, and {labels.size} labels.")
    return list(
        whole_numbers(labels.astype(float) if labels.dtype.kind in "iub" else labels, count, f"labels in {path}")
    )


def _by_split(keys: list[str]) -> dict[str, dict[str, str]]:
    """For each split, its arrays by their names without the split's."""
    splits: dict[str, dict[str, str]] = {}
    for key in keys:
        words = split_name(key).split("_")
        split = next((word for word in words if word in KINDS), UNSPLIT)
        splits.setdefault(split, {})["_".join(word for word in words if word != split)] = key
    return splits
