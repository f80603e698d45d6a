"""Edits for transformers."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from epsball.attacks.edits.backward import BlockEdit, with_gradient
from epsball.attacks.objective import Edit, Pass
from epsball.models.blocks import Site
from epsball.models.fast import onednn
from epsball.models.fast.model import FastModel
from epsball.models.fast.trace import is_attention_softmax
from epsball.models.intercepting import Call, Interceptor


class AttentionEdit(Edit):
    def obstacle(self, fast_model: FastModel) -> str | None:
        if not fast_model.classifier.anatomy.attentions:
            return f"pna, tgr and fpr need a transformer, and {fast_model.name} has no attention."
        return super().obstacle(fast_model)


@dataclass(eq=False)
class _EditingAttention(Interceptor):
    """Hands `edit` each layer's number and its weights, of shape [images or windows, heads, tokens, tokens]."""

    edit: Callable[[int, Tensor], Tensor]
    layers: Iterator[int] = field(default_factory=count)

    def intercept(self, func: Call, /, *args: Any, **kwargs: Any) -> Any:
        if func is F.scaled_dot_product_attention and onednn.is_plain_attention(*args, **kwargs):
            with self:  # a fused kernel never shows its weights
                return onednn.attention(*args, **kwargs)
        result = func(*args, **kwargs)
        return self.edit(next(self.layers), result) if is_attention_softmax(func, result) else result


@dataclass(frozen=True)
class PayNoAttention(AttentionEdit):
    """PNA: no gradient passes through the attention weights (Wei et al., 2022)."""

    def applied(self, surrogate: FastModel, at: Pass) -> AbstractContextManager[object]:
        return _EditingAttention(lambda layer, weights: weights.detach())


@dataclass(frozen=True)
class TokenGradientRegularisation(AttentionEdit, BlockEdit):
    """TGR: scales each block's gradients down, and drops those of the most extreme tokens (Zhang et al., 2023).

    Ours takes each image's own extreme tokens, at the attention weights and where each branch starts.
    """

    attention: float = 0.25
    qkv: float = 0.75
    mlp: float = 0.5

    @contextmanager
    def applied(self, surrogate: FastModel, at: Pass) -> Iterator[None]:
        def regularise_weights(gradient: Tensor) -> Tensor:
            flat = gradient.flatten(-2)
            extremes = torch.stack([flat.argmax(-1), flat.argmin(-1)], -1)
            rows, columns = (
                torch.ones_like(gradient[..., 0]).scatter_(-1, places, 0)
                for places in (extremes // gradient.shape[-1], extremes % gradient.shape[-1])
            )
            return (gradient * (self.attention * rows)[..., None]).mul_(columns[..., None, :])

        def regularise_tokens(values: Tensor, site: Site) -> Tensor:
            def regularise(gradient: Tensor) -> Tensor:
                tokens = gradient.flatten(1, -2) * (self.mlp if site.place else self.qkv)
                extremes = torch.stack([tokens.argmax(1), tokens.argmin(1)], 1)
                return tokens.scatter_(1, extremes, 0).view_as(gradient)

            return with_gradient(values, regularise)

        with (
            _EditingAttention(lambda layer, weights: with_gradient(weights, regularise_weights)),
            surrogate.blocks.editing("branches", regularise_tokens),
        ):
            yield


@dataclass(frozen=True)
class ForwardRefinement(AttentionEdit, BlockEdit):
    """FPR: random attention in some blocks, and momentum on what each branch adds (Ren et al., 2025).

    The blocks are the authors' five of twelve, or those at the same depths in another model.
    """

    spread: float = 25.0
    """Attention weights are multiplied by 1 plus or minus this, before a second softmax."""
    scale: float = 0.8
    decay: float = 0.3

    remembers = True

    @contextmanager
    def applied(self, surrogate: FastModel, at: Pass) -> Iterator[None]:
        varied = {round(block * (surrogate.classifier.anatomy.attentions - 1) / 11) for block in (0, 1, 4, 9, 11)}

        def vary(layer: int, weights: Tensor) -> Tensor:
            if layer not in varied:
                return weights
            draws = at.rng.at(layer).centred(weights.numel() // len(at.clean)).view_as(weights)
            return (weights * draws.mul_(self.spread).add_(1).to(weights.dtype)).softmax(-1)

        def remember(values: Tensor, site: Site) -> Tensor:
            key = ("fpr", surrogate, site.block, site.place)
            return at.memory.accumulate(key, values.reshape(len(at.clean), -1) * self.scale, self.decay).view_as(values)

        with _EditingAttention(vary), surrogate.blocks.editing("results", remember):
            yield
