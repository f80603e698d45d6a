"""The tuned path: a model's own code runs, and its heavy calls are rerouted on the way.

Nothing is copied or edited, so this works for any module, wrapper or closure. The cast, folded and packed weights
live in a `FastOpsMode` object, which lasts for one job unless `packed_for` keeps it.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from epsball.models.fast import onednn
from epsball.models.fast.trace import BatchNorm
from epsball.models.intercepting import Call, Interceptor

Layer = Callable[[Tensor], Tensor]

_LONGEST_UNFUSED_ATTENTION = 600
"""Tokens. Beyond this the score matrices outgrow the cache."""

_METHODS: dict[object, str] = {
    F.linear: "_linear",
    F.conv2d: "_conv2d",
    F.batch_norm: "_batch_norm",
    F.multi_head_attention_forward: "_multi_head_attention",
}


class FastOpsMode(Interceptor):
    """Runs convolutions and linear layers frozen, channels-last and in `dtype`.

    `folds` maps a convolution's weight to the BatchNorm that it absorbs. The layer whose weight is `head` stays in
    fp32, because logits in bf16 are too coarse to compare.
    """

    def __init__(self, dtype: torch.dtype, folds: Mapping[int, BatchNorm] | None = None, head: int | None = None):
        self._dtype = dtype
        self._folds = folds or {}
        self._head = head
        self._absorbed = {id(norm.mean) for norm in self._folds.values()}
        self._layers: dict[tuple[object, ...], tuple[Layer, object]] = {}  # holding the weights keeps their ids unique

    def intercept(self, func: Call, /, *args: Any, **kwargs: Any) -> Any:
        # Stored bound methods would make a cycle, which keeps the weights alive until the collector runs.
        handler = getattr(self, _METHODS[func]) if func in _METHODS else _ANY_WEIGHTS.get(func, func)
        return handler(*args, **kwargs)

    def forget(self) -> None:
        """Drops the cached weights, after the model's own have changed."""
        self._layers.clear()

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not _constant(weight, bias) or input.ndim < 2 or weight.ndim != 2:
            return F.linear(input, weight, bias)
        key = (id(weight), id(bias))
        if key not in self._layers:
            with _lasting():
                layer = _linear_layer(*self._frozen(weight, bias, id(weight) == self._head))
            self._layers[key] = (layer, (weight, bias))
        return self._layers[key][0](input)

    def _conv2d(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        norm = self._folds.get(id(weight))
        if norm is None and not _constant(weight, bias):
            return F.conv2d(input, weight, bias, stride, padding, dilation, groups)
        layout = (_pair(stride), _pair(padding), _pair(dilation), groups)
        key = (id(weight), id(bias), *layout)
        if key not in self._layers:
            with _lasting():
                folded = (weight, bias) if norm is None else norm.fold(weight, bias)
                made = _convolution_layer(*self._frozen(*folded, id(weight) == self._head), *layout)
            self._layers[key] = (made, (weight, bias))
        layer = self._layers[key][0]
        return layer(input) if input.ndim == 4 else layer(input[None])[0]

    def _multi_head_attention(self, *args: Any, **options: Any) -> Any:
        """Plain self-attention, spelt out, because no mode sees the calls inside torch's own function."""
        tokens, key, value, _, heads, weight, bias, key_bias, _, zero_attention, _, out_weight, out_bias = args
        special = ("training", "need_weights", "is_causal", "use_separate_proj_weight")
        unmasked = all(options.get(name) is None for name in ("key_padding_mask", "attn_mask", "static_k"))
        plain = tokens is key is value and tokens.ndim == 3 and key_bias is None and not zero_attention
        if not plain or not unmasked or any(options.get(name) for name in special):
            return F.multi_head_attention_forward(*args, **options)
        parts = self._linear(tokens.transpose(0, 1), weight, bias).unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        return self._linear(_attention(*parts).transpose(1, 2).flatten(2), out_weight, out_bias).transpose(0, 1), None

    def _frozen(self, weight: Tensor, bias: Tensor | None, is_head: bool) -> tuple[Tensor, Tensor | None]:
        dtype = torch.float32 if is_head else self._dtype
        return weight.detach().to(dtype), None if bias is None else bias.detach().to(dtype)

    def _batch_norm(self, input: Tensor, running_mean: Tensor | None, *args: Any, **kwargs: Any) -> Tensor:
        return input if id(running_mean) in self._absorbed else F.batch_norm(input, running_mean, *args, **kwargs)


class TrainingOpsMode(Interceptor):
    """The faster calls that also serve while weights need their gradients."""

    def intercept(self, func: Call, /, *args: Any, **kwargs: Any) -> Any:
        return _ANY_WEIGHTS.get(func, func)(*args, **kwargs)


@contextmanager
def _lasting() -> Iterator[None]:
    """For weights that later passes use too. Those made in a model's own inference mode would take no gradient."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def _attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Tensor:
    short = query.device.type == "cpu" and key.shape[-2] <= _LONGEST_UNFUSED_ATTENTION
    if short and query.requires_grad and onednn.is_plain_attention(query, key, value, *args, **options):
        return onednn.attention(query, key, value, **options)
    return F.scaled_dot_product_attention(query, key, value, *args, **options)


def _view(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Code written for planar images flattens them with `view`, which channels-last strides do not allow."""
    try:
        return tensor.view(*args, **kwargs)
    except RuntimeError:
        return tensor.contiguous().view(*args, **kwargs)


_ANY_WEIGHTS: dict[object, Callable[..., Any]] = {F.scaled_dot_product_attention: _attention, Tensor.view: _view}


def _constant(weight: Tensor, bias: Tensor | None) -> bool:
    """A weight that the model computes during its pass cannot be cached."""
    return isinstance(weight, nn.Parameter) and (bias is None or isinstance(bias, nn.Parameter))


def _pair(value: Any) -> Any:
    if isinstance(value, str):
        return value
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


def _linear_layer(weight: Tensor, bias: Tensor | None) -> Layer:
    if onednn.available(weight.device, weight.dtype):
        return onednn.Linear(weight, bias)

    def layer(inputs: Tensor) -> Tensor:
        with torch.autocast(weight.device.type, enabled=False):  # or an fp32 head would be cast down again
            return F.linear(inputs.to(weight.dtype), weight, bias)

    return layer


def _convolution_layer(weight: Tensor, bias: Tensor | None, *layout: Any) -> Layer:
    padded_by_name = any(isinstance(setting, str) for setting in layout)  # "same" or "valid"
    if onednn.available(weight.device, weight.dtype) and not padded_by_name:
        return onednn.Convolution(weight, bias, *layout)
    weight = weight.to(memory_format=torch.channels_last)
    return lambda inputs: F.conv2d(inputs.to(weight.dtype, memory_format=torch.channels_last), weight, bias, *layout)
