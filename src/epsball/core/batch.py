"""Helpers for values whose tensors all have one row per image."""

import dataclasses
from collections.abc import Iterator
from typing import TypeVar, cast

import torch
from torch import Tensor

T = TypeVar("T")


def select(value: T, rows: Tensor | slice) -> T:
    """The given rows of every tensor in a tensor, tuple or dataclass. Other values pass through."""
    if isinstance(value, Tensor):
        return cast(T, value[rows])
    if isinstance(value, tuple):
        return cast(T, tuple(select(item, rows) for item in value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.replace(value, **{name: select(item, rows) for name, item in vars(value).items()})
    return value


def joined(first: T, second: T) -> T:
    """The rows of two tensors, or of two dataclasses of them, one after the other."""
    if isinstance(first, Tensor):
        return cast(T, torch.cat([first, cast(Tensor, second)]))
    fields = {name: joined(value, getattr(second, name)) for name, value in vars(first).items()}
    return type(first)(**fields)


def chunks(count: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def per_image(values: Tensor) -> Tensor:
    """[N] values, shaped to broadcast against [N, C, H, W] images."""
    return values.view(-1, 1, 1, 1)


def norms(images: Tensor, order: float) -> Tensor:
    flat = images.flatten(1)
    if order == 2:
        return cast(Tensor, torch.linalg.vector_norm(flat, dim=1))
    # On a CPU these are several times faster than vector_norm.
    return flat.abs().sum(1) if order == 1 else flat.abs().amax(1)


def normalised(images: Tensor, order: float) -> Tensor:
    """Each image scaled to norm 1. An all-zero image stays zero."""
    return images / per_image(norms(images, order).clamp_min(torch.finfo(images.dtype).tiny))


def reads_at_once(values: Tensor) -> bool:
    """Whether looking at these values is free. On a GPU it means waiting for all the work that is queued."""
    return values.device.type == "cpu"


def overwrite(destination: Tensor, source: Tensor, where: Tensor) -> None:
    """Copies, in place, the rows for which `where` holds."""
    if reads_at_once(destination):  # torch.where is slow on a CPU
        rows = where.nonzero()[:, 0]
        destination.index_copy_(0, rows, source.index_select(0, rows))
    else:
        torch.where(where.view(-1, *[1] * (source.ndim - 1)), source, destination, out=destination)


def evenly_spread(count: int, most: int) -> Tensor:
    """At most `most` positions below `count`, from the first to the last."""
    return torch.linspace(0, count - 1, min(count, most)).round().long()
