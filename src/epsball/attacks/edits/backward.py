"""Edits that leave a model's answer alone and change its gradient."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from epsball.attacks.edits.derivatives import SoftPooling, WithBackward, plain_window
from epsball.attacks.objective import Edit, Pass
from epsball.core.grammar import within
from epsball.models.blocks import Site
from epsball.models.fast.model import FastModel
from epsball.models.fast.trace import activation_of
from epsball.models.intercepting import Call, Interceptor

_POOLING_SHARPNESS = 10


class BlockEdit(Edit):
    def obstacle(self, fast_model: FastModel) -> str | None:
        return fast_model.blocks.obstacle


def with_gradient(values: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """The same values, whose gradient goes through `change`."""
    if values.requires_grad:
        values = values.view_as(values)  # so that other readers of these values are not affected
        values.register_hook(change)
    return values


@dataclass(frozen=True)
class SkipGradient(BlockEdit):
    """SGM: weakens the gradient through residual branches, in favour of skip paths (Wu et al., 2020).

    The first block of each of a ResNet's stages is left alone.
    """

    decay: float = 0.2
    """The paper's gamma."""

    def applied(self, surrogate: FastModel, at: Pass) -> AbstractContextManager[object]:
        def weaken(values: Tensor, site: Site) -> Tensor:
            return values if site.opens_stage else with_gradient(values, lambda gradient: gradient * self.decay)

        return surrogate.blocks.editing("branches", weaken)


@dataclass(frozen=True)
class SmoothBackward(Edit):
    """BPA: SiLU's derivative for later activations, and a soft one for max pooling (Wang et al., 2023).

    Ours also smooths GELUs, and its pooling gives the padding no share.
    """

    start: float = within("[0, 1]", 0.5)
    """The share of the activations, from the input on, that keep their own derivative."""
    width: float = within("(0, inf)", 1.0)
    """How far the smoothed derivative is spread out."""
    pooling: bool = True

    def obstacle(self, fast_model: FastModel) -> str | None:
        has_activations = fast_model.classifier.anatomy.activations
        return None if has_activations else f"bpa needs ReLUs or GELUs, and {fast_model.name} has none."

    def applied(self, surrogate: FastModel, at: Pass) -> AbstractContextManager[object]:
        return _Smoothing(self, self.start * surrogate.classifier.anatomy.activations)


@dataclass(eq=False)
class _Smoothing(Interceptor):
    edit: SmoothBackward
    untouched: float
    """How many of the activations to come keep their own derivative."""

    def intercept(self, func: Call, /, *args: Any, **kwargs: Any) -> Any:
        if activation := activation_of(func, args, kwargs):
            self.untouched -= 1
            if self.untouched <= -1 and args[0].requires_grad:
                scaled = args[0].detach() if self.edit.width == 1 else args[0].detach() / self.edit.width
                return WithBackward.apply(args[0], activation, torch.ops.aten.silu_backward, scaled)
        is_soft_pooling = func is F.max_pool2d and self.edit.pooling and args[0].requires_grad
        if is_soft_pooling and (window := plain_window(*args, **kwargs)):
            return SoftPooling.apply(args[0], window, _POOLING_SHARPNESS)
        return func(*args, **kwargs)
