"""One observed pass through a model: what it computes, whatever classes it is made of."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from epsball.models.intercepting import Call, Interceptor, leaves, tensors_in

_SOFTMAXES = {F.softmax, torch.softmax, Tensor.softmax}
SQUASHES = {*_SOFTMAXES, F.sigmoid, torch.sigmoid, Tensor.sigmoid}
_ACTIVATIONS = {F.relu, torch.relu, Tensor.relu, F.relu6, F.hardtanh, F.gelu}


def activation_of(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[Tensor], Tensor] | None:
    """If this is a call of ReLU, ReLU6 or GELU, that function, out of place."""
    if func not in _ACTIVATIONS or len(args) != 1 or kwargs.get("min_val", 0) != 0:
        return None
    return partial(func, **{name: value for name, value in kwargs.items() if name != "inplace"})


def _storage_of(result: Any) -> object:
    return result.untyped_storage() if isinstance(result, Tensor) and result.layout == torch.strided else None


def is_attention_softmax(func: Any, result: Any) -> bool:
    return func in _SOFTMAXES and result.ndim == 4 and result.shape[2] == result.shape[3] > 1


@dataclass(frozen=True)
class BatchNorm:
    """The arguments of one eval-mode call of `batch_norm`."""

    mean: Tensor
    variance: Tensor
    weight: Tensor | None
    bias: Tensor | None
    eps: float

    def fold(self, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """The weight and bias of a convolution that does this normalisation too."""
        scale = (self.variance + self.eps).rsqrt() * (1 if self.weight is None else self.weight)
        shift = ((0 if bias is None else bias) - self.mean) * scale + (0 if self.bias is None else self.bias)
        return weight * scale.view(-1, 1, 1, 1), shift


@dataclass
class Anatomy:
    """What one pass showed of a model. Weights are identified by their `id`."""

    folds: dict[int, BatchNorm] = field(default_factory=dict)
    """For each convolution's weight, the BatchNorm that alone reads its result. Shared layers are left out."""
    head: int | None = None
    """The weight of the last linear layer."""
    widest: int = 1
    """The number of values in the largest result of a convolution or linear layer."""
    activations: int = 0
    attentions: int = 0
    uses_batch_statistics: bool = False
    ends_in_layer: bool = False
    """Its output is that of a convolution or a linear layer, at most reshaped."""


class Trace(Interceptor):
    """Watches the torch calls of one forward pass."""

    def __init__(self) -> None:
        self.operations: list[tuple[object, ...]] = []
        """Each call's name and plain arguments."""
        self.devices: dict[torch.device, None] = {}
        """Where the tensors are that calls were given, even if they then failed."""
        self._anatomy = Anatomy()
        self._convolutions: dict[int, tuple[Tensor, int]] = {}  # holding each result keeps its id unique
        self._normalised: dict[int, BatchNorm] = {}
        self._uses: Counter[int] = Counter()
        self._last_layer: object = None

    def intercept(self, func: Call, /, *args: Any, **kwargs: Any) -> Any:
        inputs = list(tensors_in((args, kwargs)))
        self.devices |= {tensor.device: None for tensor in inputs if tensor.ndim}
        result = func(*args, **kwargs)
        if next(tensors_in(result), None) is not None:  # asking for a shape is no use of the values
            self._uses.update(map(id, inputs))
            self._anatomy.ends_in_layer &= _storage_of(result) is self._last_layer
        plain = (value for value in leaves((args, kwargs)) if isinstance(value, int | float | str | slice))
        name = getattr(func, "__name__", "")
        if name != "__get__":  # reading a shape or a device
            self.operations.append((name, *plain))
        if func is F.batch_norm and kwargs["training"]:
            # timm standardises weights so, as [1, channels, values].
            self._anatomy.uses_batch_statistics |= args[0].ndim != 3
        self._anatomy.uses_batch_statistics |= name.endswith("_dynamic")  # int8 with a scale for each batch
        self._anatomy.activations += activation_of(func, args, kwargs) is not None
        fused = func in (F.scaled_dot_product_attention, F.multi_head_attention_forward)
        self._anatomy.attentions += fused or is_attention_softmax(func, result)
        if func in (F.conv2d, F.linear) and len(args) > 1:
            self._anatomy.ends_in_layer = True
            self._last_layer = _storage_of(result)
            self._anatomy.widest = max(self._anatomy.widest, result.numel())
            if func is F.linear:
                self._anatomy.head = id(args[1])
            elif isinstance(args[1], nn.Parameter):
                self._convolutions[id(result)] = (result, id(args[1]))
                self._uses[id(result)] = 0  # a freed tensor may have had the same id
        elif func is F.batch_norm and not kwargs["training"] and id(args[0]) in self._convolutions:
            self._normalised[id(args[0])] = BatchNorm(args[1], args[2], kwargs["weight"], kwargs["bias"], kwargs["eps"])
        return result

    def anatomy(self) -> Anatomy:
        for result, norm in self._normalised.items():
            weight = self._convolutions[result][1]
            if self._uses[result] == self._uses[weight] == self._uses[id(norm.mean)] == 1:
                self._anatomy.folds[weight] = norm
        return self._anatomy
