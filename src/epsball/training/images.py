"""Training images: decoded once, kept where they are quickest to reach, and augmented on the device."""

import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from epsball.core.batch import chunks, per_image
from epsball.core.rng import Rng
from epsball.runtime.progress import bar

_MOST_IN_MEMORY = 2**31
_VALUES_AT_ONCE = 2**21


@dataclass(frozen=True)
class ImageSet:
    """`rows` picks the images in use, so subsets share their pixels."""

    pixels: Tensor
    labels: Tensor
    rows: Tensor

    def __len__(self) -> int:
        return len(self.rows)

    def subset(self, positions: Tensor) -> "ImageSet":
        return replace(self, rows=self.rows[positions])

    def take(self, positions: Tensor | slice) -> tuple[Tensor, Tensor]:
        rows = self.rows[positions]
        return self.pixels[rows.to(self.pixels.device)], self.labels[rows]


def gathered(title: str, like: Tensor, count: int, read: Callable[[slice], Tensor], device: torch.device) -> Tensor:
    """`count` images shaped like the batch `like`: on a GPU if they fit easily, in a mapped file if they are many."""
    shape = (count, *like.shape[1:])
    size = math.prod(shape) * like.dtype.itemsize
    if like.dtype != torch.float64 and size < _free_memory(device) / 4:  # not every device has float64
        pixels = torch.empty(shape, dtype=like.dtype, device=device)
    elif size > _MOST_IN_MEMORY:
        with tempfile.TemporaryFile() as file:
            pixels = torch.from_numpy(np.memmap(file, np.uint8, "w+", shape=size)).view(like.dtype).view(shape)
    else:
        pixels = torch.empty(shape, dtype=like.dtype)
    with bar(title, count, shared=False) as advance:
        for rows in chunks(count, max(_VALUES_AT_ONCE // like[0].numel(), 1)):
            pixels[rows] = read(rows)
            advance(rows.stop - rows.start)
    return pixels


def _free_memory(device: torch.device) -> int:
    """0 for the CPU, and for devices that share its memory."""
    module = torch.get_device_module(device)
    return int(module.mem_get_info(device)[0]) if hasattr(module, "mem_get_info") else 0


def augmented(images: Tensor, kind: str, rng: Rng) -> Tensor:
    """Mirrors half of the images, and with "crop" also shifts each by up to an eighth of its side."""
    if kind == "none":
        return images
    images = images.lerp(images.flip(3), per_image(rng.at("flip").integers(2).to(images.dtype)))
    if kind == "crop":
        for axis in (2, 3):
            length = images.shape[axis]
            shifts = rng.at("shift", axis).integers(2 * (length // 8) + 1) - length // 8
            source = (torch.arange(length, device=images.device) + shifts[:, None]).abs()
            source = length - 1 - (length - 1 - source).abs()  # reflected at both edges
            along_axis = (-1, 1) if axis == 2 else (1, -1)
            images = images.gather(axis, source.view(len(images), 1, *along_axis).expand_as(images))
    return images
