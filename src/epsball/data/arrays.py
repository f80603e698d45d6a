"""NumPy's .npz files."""

import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from epsball.data.dataset import Dataset, Label, numbered, whole_numbers
from epsball.data.sources import Pictures, Tensors
from epsball.data.splits import SPLITS, choose_split
from epsball.messages import EpsballError, first_line, require
from epsball.threat import LEVELS

MOST_BYTES = 2**34

_IMAGE_KEYS = ("images", "image", "imgs", "img", "x", "data", "arr_0")
_LABEL_KEYS = ("labels", "label", "y", "targets", "target", "arr_1")


def from_npz(path: Path, split: str | None, preferred: str) -> Dataset:
    """Arrays such as images and labels, x and y, or x_test and y_test."""
    try:
        with np.load(path, allow_pickle=False) as file:
            splits = _by_split(file.files)
            chosen = choose_split(splits, split, preferred)
            images, labels = (
                next((chosen[key] for key in keys if key in chosen), None) for keys in (_IMAGE_KEYS, _LABEL_KEYS)
            )
            images = images or (next(iter(chosen.values())) if len(chosen) == 1 else None)
            if images is None or (labels is None and len(chosen) > 1):
                raise EpsballError(f"{path} has the arrays {file.files}. Name two of them 'images' and 'labels'.")
            size = sum(entry.file_size for entry in file.zip.infolist() if entry.filename[:-4] in (images, labels))
            require(
                size <= MOST_BYTES, f"{path} unpacks to {size:,} bytes, and the limit is {MOST_BYTES:,}. Use Parquet."
            )
            data = from_arrays(file[images], None if labels is None else file[labels], path)
    except EpsballError:
        raise
    except (OSError, ValueError, TypeError, EOFError, StopIteration, MemoryError, zipfile.BadZipFile) as error:
        raise EpsballError(f"Cannot read {path} as plain arrays from numpy.savez: {first_line(error)}") from error
    tested = next((name for name in SPLITS if name != "train" and splits.get(name, chosen) is not chosen), None)
    return replace(data, test=(lambda: from_npz(path, tested, "test")) if tested else None)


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


def _classes(labels: np.ndarray[Any, Any], count: int, path: Path) -> list[Label]:
    if labels.dtype.kind in "US" and labels.size == count:
        return list(labels.astype(str).ravel().tolist())
    if labels.ndim == 2 and labels.shape[1] > 1 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)  # one-hot
    return list(
        whole_numbers(labels.astype(float) if labels.dtype.kind in "iub" else labels, count, f"labels in {path}")
    )


def _by_split(keys: list[str]) -> dict[str, dict[str, str]]:
    """For each split, its arrays by their names without the split's."""
    splits: dict[str, dict[str, str]] = {}
    for key in keys:
        words = key.lower().split("_")
        split = next((word for word in words if word in SPLITS), "other")
        splits.setdefault(split, {})["_".join(word for word in words if word != split)] = key
    return splits
