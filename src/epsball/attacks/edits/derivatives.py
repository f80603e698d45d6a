"""Activations and max pooling that compute what they always do, and have another derivative."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

Window = tuple[list[int], ...]
"""The size, stride and padding of a pooling."""


class WithBackward(torch.autograd.Function):
    """`activation(values)`, whose gradient is `backward(gradient, saved)`."""

    @staticmethod
    def forward(
        ctx: Any,
        values: Tensor,
        activation: Callable[[Tensor], Tensor],
        backward: Callable[[Tensor, Tensor], Tensor],
        saved: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(saved)
        ctx.rule = backward
        return activation(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.rule(gradient, *ctx.saved_tensors), None, None, None


def plain_window(
    values: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, **options: Any
) -> Window | None:
    """From the arguments of `max_pool2d`, unless they ask for more than `SoftPooling` does."""
    sizes = tuple(
        [size] * 2 if isinstance(size, int) else list(size) for size in (kernel_size, stride or kernel_size, padding)
    )
    return sizes if dilation in (1, (1, 1)) and not any(options.values()) and values.ndim == 4 else None


class SoftPooling(torch.autograd.Function):
    """Max pooling that shares each window's gradient by a softmax."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, window: Window, sharpness: Tensor | float) -> Tensor:
        largest = F.max_pool2d(values, window[0], window[1], window[2])
        ctx.save_for_backward(values, largest)
        ctx.window = window
        ctx.sharpness = sharpness
        return largest.clone()  # the model may go on to change it in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        values, largest = ctx.saved_tensors
        size, stride, (top, left) = ctx.window
        padded = F.pad(values, (left, left, top, top), value=-torch.inf) if top or left else values
        rows, columns = (
            [slice(start, start + (count - 1) * step + 1, step) for start in range(side)]
            for side, step, count in zip(size, stride, largest.shape[2:], strict=True)
        )
        places = [(..., row, column) for row in rows for column in columns]
        weights = [(padded[place] - largest).mul_(ctx.sharpness).clamp_min_(-20).exp_() for place in places]
        shares = gradient / sum(weights[1:], weights[0])
        result = torch.zeros_like(padded)
        for place, weight in zip(places, weights, strict=True):
            result[place].addcmul_(weight, shares)
        return result[..., top : top + values.shape[2], left : left + values.shape[3]], None, None
