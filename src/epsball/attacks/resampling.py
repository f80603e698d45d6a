"""Resizing and blurring as one matrix per axis, which keeps shapes fixed while every image gets its own draw."""

import torch
from torch import Tensor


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


def blur_matrix(length: int, kernel: Tensor) -> Tensor:
    """[length, length]: convolution with an odd, symmetric kernel and zero padding."""
    pixels = torch.arange(length, device=kernel.device)
    taps = pixels[:, None] - pixels + len(kernel) // 2
    return kernel[taps.clamp(0, len(kernel) - 1)] * ((taps >= 0) & (taps < len(kernel)))
