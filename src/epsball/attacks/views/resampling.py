"""Moving pixels about in ways that keep shapes fixed while every image gets its own draw."""

import torch
from torch import Tensor
from torch.nn import functional as F


def resample(images: Tensor, down: Tensor, across: Tensor) -> Tensor:
    """`down @ images @ across.T`, for matrices that are shared or of shape [N, out, in]."""
    down, across = (matrix.to(images).unsqueeze(-3) for matrix in (down, across))
    return down @ images @ across.transpose(-2, -1)


def shrink_matrix(length: int, resized: Tensor, offset: Tensor, dtype: torch.dtype) -> Tensor:
    """[N, length, length]: a bilinear resize to `resized` pixels, placed at `offset` among zeros."""
    pixels = torch.arange(length, device=resized.device, dtype=dtype)
    inside = pixels - offset[:, None]
    source = ((inside + 0.5) * (length / resized[:, None].to(dtype)) - 0.5).clamp(0, length - 1)
    source = source.masked_fill((inside < 0) | (inside >= resized[:, None]), -2)
    return (source[..., None] - pixels).abs_().neg_().add_(1).clamp_min_(0)


def tent_matrix(source: Tensor, reach: Tensor) -> Tensor:
    """[N, length, length]: each pixel averages those within `reach` [N] of its `source` [N, length]; zeros outside."""
    length = source.shape[1]
    pixels = torch.arange(length, device=source.device, dtype=source.dtype)
    weights = (source[..., None] - pixels).abs_().neg_().add_(reach[:, None, None]).clamp_min_(0)
    inside = (source >= -0.5) & (source <= length - 0.5)
    return weights.mul_((inside / weights.sum(2).clamp_min(1e-6))[..., None])


def blur_matrix(length: int, kernel: Tensor) -> Tensor:
    """[length, length]: convolution with an odd, symmetric kernel and zero padding."""
    pixels = torch.arange(length, device=kernel.device)
    taps = pixels[:, None] - pixels + len(kernel) // 2
    return kernel[taps.clamp(0, len(kernel) - 1)] * ((taps >= 0) & (taps < len(kernel)))


def low_pass_matrix(length: int, kept: float, like: Tensor) -> Tensor:
    """[length, length]: keeps that share of the cosine transform's frequencies."""
    pixels = torch.arange(length, device=like.device, dtype=like.dtype)
    waves = F.normalize((pixels[: max(round(kept * length), 1), None] * (pixels + 0.5) * (torch.pi / length)).cos())
    return waves.T @ waves


def centres(images: Tensor) -> tuple[Tensor, Tensor]:
    """Where pixels lie, in pixels from the top left corner: rows as [1, H, 1] and columns as [1, 1, W]."""
    rows, columns = (torch.arange(side, device=images.device, dtype=images.dtype) + 0.5 for side in images.shape[-2:])
    return rows[None, :, None], columns[None, None, :]


def warp(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Reads each pixel at a place given like `centres`, bilinearly. Outside the image there are zeros."""
    count, _, height, width = images.shape
    grid = [(at * (2 / side) - 1).expand(count, height, width) for at, side in ((columns, width), (rows, height))]
    return F.grid_sample(images, torch.stack(grid, -1), align_corners=False)


def turned(rows: Tensor, columns: Tensor, degrees: Tensor) -> tuple[Tensor, Tensor]:
    """Places, rotated about zero."""
    cosine, sine = degrees.deg2rad().cos(), degrees.deg2rad().sin()
    return rows * cosine - columns * sine, rows * sine + columns * cosine
