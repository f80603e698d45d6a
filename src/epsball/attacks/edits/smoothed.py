"""Smoothed gradients: a unit that is off, but could be turned on within the budget, still has a say."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from epsball.attacks.edits.derivatives import SoftPooling, WithBackward, plain_window
from epsball.attacks.objective import Edit, Pass
from epsball.core.grammar import within
from epsball.models.fast.model import FastModel
from epsball.models.intercepting import Call, Interceptor

_RELUS = {F.relu, torch.relu, Tensor.relu}
_OTHER_ACTIVATIONS = {
    *(F.relu6, F.hardtanh, F.leaky_relu, F.prelu, torch.prelu, F.hardswish, F.hardsigmoid),
    *(F.elu, F.celu, F.selu, F.gelu, F.silu, F.mish, F.softplus),
}
_DRAWS = 64
"""Layers past this many take the same draws again."""
_NARROWEST = 1e-3
_LOWEST_LOGIT = -15
"""Smaller slopes would multiply to subnormal numbers, which are slow on a CPU."""


@dataclass(frozen=True)
class SmoothedGradients(Edit):
    """Blurs the derivative of each activation and max pooling, less and less as the search goes on.

    It is our own, and the forward pass stays exact. A ReLU gets the derivative sigmoid(h / t), any other activation
    its mean slope from h - 3t to h + 3t, and a pooling shares its gradient by a softmax. The temperature t is a share
    of the layer's mean |h| for the image.
    """

    width: float = within("(0, inf)", 0.55)
    """That share at the start, over the root of how far the budget lets a value move. It falls quadratically to 0."""
    until: float = within("(0, 1]", 1.0)
    """The share of the search after which it has reached 0. Later passes are the model's own, and quicker."""
    spread: float = within("[1, inf)", 1.0)
    """Each attempt draws a factor from 1 / spread to spread for each image, and another for each of its layers."""
    pooling: float = within("[0, inf)", 1.0)
    """The temperature of max pooling, as a multiple of an activation's. With 0 it keeps its own derivative."""

    def applied(self, surrogate: FastModel, at: Pass) -> AbstractContextManager[object]:
        if at.progress > self.until:
            return nullcontext()
        width = self.width * (1 - at.progress / self.until) ** 2
        share: Tensor | float = max(width * math.sqrt(at.radius), _NARROWEST)
        if at.radii is not None:
            share = (width * at.radii.sqrt()).clamp_min(_NARROWEST)
        if self.spread == 1:
            return _Smoothing(cycle([share]), self.pooling)
        draws = at.attempt.at("smoothing").centred(1 + _DRAWS)
        shares = share * self.spread ** (draws[:, :1] + draws[:, 1:]).T
        return _Smoothing(cycle(shares), self.pooling)


@dataclass(eq=False)
class _Smoothing(Interceptor):
    shares: Iterator[Tensor | float]
    """For each layer in turn: one share, or one for each image."""
    pooling: float

    def intercept(self, func: Call, /, *args: Any, **kwargs: Any) -> Any:
        if (func in _RELUS or func in _OTHER_ACTIVATIONS) and _is_smoothable(args):
            activation = partial(_out_of_place, func, args[1:], kwargs)
            values = args[0].detach()
            temperature = self._temperature(values)
            if func in _RELUS:
                slope = (values * temperature.reciprocal_()).clamp_min_(_LOWEST_LOGIT).sigmoid_()
            else:
                slope = _secant(activation, values, temperature)
            return WithBackward.apply(args[0], activation, _through, slope)
        if func is F.max_pool2d and self.pooling and _is_smoothable(args) and (window := plain_window(*args, **kwargs)):
            return SoftPooling.apply(args[0], window, 1 / (self.pooling * self._temperature(args[0].detach())))
        return func(*args, **kwargs)

    def _temperature(self, values: Tensor) -> Tensor:
        size = values.abs().mean(tuple(range(1, values.ndim)), keepdim=True)
        share = next(self.shares)
        if isinstance(share, Tensor):  # a layer may have several rows for each image, such as a Swin's windows
            rows, remainder = divmod(len(values), len(share))
            share = share.mean() if remainder else share.repeat_interleave(rows).view_as(size)
        return size.mul_(share).clamp_min_(torch.finfo(size.dtype).tiny ** 0.5)


def _through(gradient: Tensor, slope: Tensor) -> Tensor:
    """A ReLU that is off stops a NaN, such as that of a root at 0, and so must its stand-in."""
    return (gradient * slope).nan_to_num_(0, 0, 0)


def _is_smoothable(args: tuple[Any, ...]) -> bool:
    return bool(args) and args[0].requires_grad and args[0].ndim > 1


def _out_of_place(func: Call, args: tuple[Any, ...], kwargs: dict[str, Any], values: Tensor) -> Tensor:
    result: Tensor = func(values, *args, **{name: value for name, value in kwargs.items() if name != "inplace"})
    return result


def _secant(activation: Callable[[Tensor], Tensor], values: Tensor, temperature: Tensor) -> Tensor:
    """In fp32, since bf16 cannot resolve a narrow one."""
    wide = values.to(torch.promote_types(values.dtype, torch.float32))
    reach = 3 * temperature.to(wide.dtype)
    with torch.no_grad():
        rise = activation(wide + reach).sub_(activation(wide - reach))
    return rise.div_(2 * reach).to(values.dtype)
