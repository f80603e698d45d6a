"""Helpers for values whose tensors all have one row per image."""

import dataclasses
from collections.abc import Iterator, Sequence
from functools import cache
from typing import cast

import torch
from torch import Tensor


def select[T](value: T, rows: Tensor | slice) -> T:
    """The given rows of every tensor in a tensor, tuple or dataclass. Other values pass through."""
    if isinstance(value, Tensor):
        return cast(T, value[rows])
    if isinstance(value, tuple):
        return cast(T, tuple(select(item, rows) for item in value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.replace(value, **{name: select(item, rows) for name, item in vars(value).items()})
    return value


def joined[T](parts: Sequence[T]) -> T:
    """The rows of tensors, or of dataclasses of them, one after the other."""
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], Tensor):
        return cast(T, torch.cat(cast(list[Tensor], parts)))
    return type(parts[0])(**{name: joined([getattr(part, name) for part in parts]) for name in vars(parts[0])})


def put[T](destination: T, rows: Tensor, source: T) -> None:
    """`destination[rows] = source`, for tensors or dataclasses of them."""
    for target, values in _paired(destination, source):
        target[rows] = values


def overwrite[T](destination: T, source: T, where: Tensor) -> None:
    """Copies, in place, the rows for which `where` holds, without waiting for a GPU."""
    rows = rows_where(where) if reads_at_once(where) else None  # torch.where is slow on a CPU
    for target, values in _paired(destination, source):
        if rows is None:
            torch.where(where.view(-1, *[1] * (values.ndim - 1)), values, target, out=target)
        else:
            target.index_copy_(0, rows, values.index_select(0, rows))


def _paired(first: object, second: object) -> list[tuple[Tensor, Tensor]]:
    if isinstance(first, Tensor):
        return [(first, cast(Tensor, second))]
    if isinstance(first, tuple):
        return list(zip(first, cast(tuple[Tensor, ...], second), strict=True))
    return [pair for name, value in vars(first).items() for pair in _paired(value, getattr(second, name))]


def rows_where(condition: Tensor) -> Tensor:
    return condition.nonzero()[:, 0]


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


def square_window(images: Tensor, side: int, draws: Tensor) -> Tensor:
    """[N, C, side * side] indices into flattened channels, for a square placed by two uniform draws per image."""
    count, channels, height, width = images.shape
    corner = (draws[:, 0] * (height - side + 1)).long() * width + (draws[:, 1] * (width - side + 1)).long()
    return (corner[:, None, None] + _offsets(side, width, images.device)).expand(count, channels, -1)


@cache
def _offsets(side: int, width: int, device: torch.device) -> Tensor:
    along = torch.arange(side, device=device)
    return (along[:, None] * width + along).flatten()


def evenly_spread(count: int, most: int) -> Tensor:
    """At most `most` positions below `count`, from the first to the last."""
    return torch.linspace(0, count - 1, min(count, most)).round().long()
