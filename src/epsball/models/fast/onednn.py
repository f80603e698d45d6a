"""Frozen linear and convolution layers for CPUs, on oneDNN with weights packed once.

PyTorch sends fp32 matrix products to a BLAS that reaches half of oneDNN's rate on some processors, and repacks a
convolution's weights at every call. A frozen layer's backward pass is one more frozen layer, so it is packed too.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional as F

_onednn = torch.ops.mkldnn
_OPERATORS = (
    "_is_mkldnn_bf16_supported",
    "_linear_pointwise",
    "_reorder_linear_weight",
    "_convolution_pointwise",
    "_reorder_convolution_weight",
)
"""They are private to torch, so a later release may not have them."""
_TYPICAL_BATCH = 8
Pair = tuple[int, int]


def available(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    if not all(hasattr(_onednn, name) for name in _OPERATORS):
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and _onednn._is_mkldnn_bf16_supported())


@dataclass(eq=False)
class Frozen(ABC):
    """An affine map with constant weights, differentiable in its input."""

    weight: Tensor
    bias: Tensor | None

    def __call__(self, inputs: Tensor) -> Tensor:
        if inputs.requires_grad and torch.is_grad_enabled():
            return cast(Tensor, _Differentiated.apply(inputs, self))
        return self.forward(inputs)

    @abstractmethod
    def forward(self, inputs: Tensor) -> Tensor: ...

    @abstractmethod
    def backward(self, gradient: Tensor, input_shape: torch.Size) -> Tensor: ...


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, layer: Frozen) -> Tensor:
        ctx.layer, ctx.shape, ctx.dtype = layer, inputs.shape, inputs.dtype
        ctx.planar = inputs.ndim == 4 and inputs.is_contiguous()
        return layer.forward(inputs).detach()  # autograd refuses in-place edits of a view that a Function returns

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        result = ctx.layer.backward(gradient, ctx.shape)
        # Earlier elementwise steps run fastest on a gradient in the layout of their own values.
        return (result.contiguous() if ctx.planar else result).to(ctx.dtype), None


class Linear(Frozen):
    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs.to(self.weight.dtype)
        return cast(Tensor, _onednn._linear_pointwise(inputs, self._packed, self.bias, "none", [], ""))

    def backward(self, gradient: Tensor, input_shape: torch.Size) -> Tensor:
        return self._transposed.forward(gradient)

    @cached_property
    def _packed(self) -> Any:
        return _onednn._reorder_linear_weight(self.weight.contiguous(), 1024)

    @cached_property
    def _transposed(self) -> "Linear":
        return Linear(self.weight.t(), None)


@dataclass(eq=False)
class Convolution(Frozen):
    """Its results are channels-last."""

    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1
    _packed: Any = field(default=None, init=False, repr=False)

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = _channels_last(inputs.to(self.weight.dtype))
        layout = (self.padding, self.stride, self.dilation, self.groups)
        if self._packed is None:
            # The first input is a lone probe image, for which oneDNN picks a layout that is slow on batches.
            typical = (_TYPICAL_BATCH, *inputs.shape[1:])
            self._packed = _onednn._reorder_convolution_weight(self.weight.contiguous(), *layout, typical)
        return cast(Tensor, _onednn._convolution_pointwise(inputs, self._packed, self.bias, *layout, "none", [], ""))

    def backward(self, gradient: Tensor, input_shape: torch.Size) -> Tensor:
        # Interleaving phases wastes some arithmetic, which pays only where oneDNN has too few channels to vectorise.
        if self.groups == 1 and self.dilation == (1, 1) and (self.stride == (1, 1) or input_shape[1] < 16):
            return self._backward_by_phases(gradient, input_shape)
        within = all(pad < size for pad, size in zip(self.padding, self.weight.shape[2:], strict=True))
        if self.groups == input_shape[1] == len(self.weight) and self.dilation == (1, 1) and within:
            return self._backward_depthwise(gradient, input_shape)
        inputs = torch.empty(input_shape, dtype=gradient.dtype, memory_format=torch.channels_last)
        result: Tensor = torch.ops.aten.convolution_backward(
            *(_channels_last(gradient), inputs, self._channels_last_weight, None),
            *(self.stride, self.padding, self.dilation, False, (0, 0), self.groups, (True, False, False)),
        )[0]
        return result

    def _backward_by_phases(self, gradient: Tensor, input_shape: torch.Size) -> Tensor:
        """One stride-1 convolution gives the gradient at every offset within a stride; then they are interleaved."""
        count, channels, height, width = input_shape
        (down, across), (top, left) = self.stride, self.padding
        adjoint, (skipped_rows, skipped_columns) = self._adjoint
        result = adjoint.forward(gradient)
        if (down, across) != (1, 1):
            phases = result.unflatten(1, (channels, down, across))
            result = phases.permute(0, 1, 4, 2, 5, 3).reshape(count, channels, result.shape[2] * down, -1)
        top, left = top - skipped_rows * down, left - skipped_columns * across
        edges = (-left, width + left - result.shape[3], -top, height + top - result.shape[2])
        return F.pad(result, edges) if any(edges) else result

    def _backward_depthwise(self, gradient: Tensor, input_shape: torch.Size) -> Tensor:
        """oneDNN's own is several times slower than its forward pass, even on a gradient spread out with zeros."""
        if self.stride != (1, 1):
            sizes = zip(input_shape[2:], self.padding, self.weight.shape[2:], strict=True)
            rows, columns = (side + 2 * pad - kernel + 1 for side, pad, kernel in sizes)
            spread = gradient.new_zeros(len(gradient), rows, columns, gradient.shape[1]).permute(0, 3, 1, 2)
            spread[:, :, :: self.stride[0], :: self.stride[1]] = gradient
            gradient = spread
        return self._mirrored.forward(gradient)

    @cached_property
    def _mirrored(self) -> "Convolution":
        (top, left), (height, width) = self.padding, self.weight.shape[2:]
        return Convolution(
            self.weight.flip(2, 3), None, padding=(height - 1 - top, width - 1 - left), groups=self.groups
        )

    @cached_property
    def _adjoint(self) -> tuple["Convolution", Pair]:
        """The convolution for `_backward_by_phases`, and how many rows and columns of pure padding it leaves out."""
        (down, across), (top, left) = self.stride, self.padding
        outputs, _, height, width = self.weight.shape
        whole = F.pad(self.weight, (0, -width % across, 0, -height % down))
        rows, columns = whole.shape[2] // down, whole.shape[3] // across
        phases = whole.reshape(outputs, -1, rows, down, columns, across).permute(1, 3, 5, 0, 2, 4)
        weight = phases.reshape(-1, outputs, rows, columns).flip(2, 3)
        skipped = (min(top, rows - 1) if down == 1 else 0, min(left, columns - 1) if across == 1 else 0)
        return Convolution(weight, None, padding=(rows - 1 - skipped[0], columns - 1 - skipped[1])), skipped

    @cached_property
    def _channels_last_weight(self) -> Tensor:
        return _channels_last(self.weight)


def _channels_last(images: Tensor) -> Tensor:
    # Unlike `contiguous`, `to` also restates the strides of a one-channel image, which oneDNN's caller goes by.
    return images.to(memory_format=torch.channels_last).contiguous(memory_format=torch.channels_last)


def is_plain_attention(query: Tensor, key: Tensor, value: Tensor, *more: Any, **options: Any) -> bool:
    """Whether `attention` can stand in for this call of `scaled_dot_product_attention`."""
    bias = options.get("attn_mask")
    special = more or any(options.get(name) for name in ("dropout_p", "is_causal", "enable_gqa"))
    return not special and (bias is None or bias.is_floating_point())


def attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, scale: float | None = None, **_: Any
) -> Tensor:
    """Attention as two matrix products. On short sequences the fused CPU kernel's backward pass is far slower."""
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.transpose(-2, -1)
    if attn_mask is not None:
        scores = scores + attn_mask.to(scores.dtype)
    return scores.softmax(-1) @ value
