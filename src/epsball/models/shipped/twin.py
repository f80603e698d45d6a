"""A differentiable twin of a shipped model, made by watching the kernels of one pass.

It is in fp32, takes any batch size, and makes the calls that the tuned path and smoothed gradients know. Rounding and
casts to integers are left out, so the twin of a quantised model is the float model that it approximates.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit._fuser import optimized_execution
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from epsball.models.intercepting import Call, map_tensors, tensors_in
from epsball.models.scores import agree
from epsball.models.shipped.graph import INPUT, Graph, Name, Step
from epsball.models.shipped.network import in_fixed_batches
from epsball.runtime.messages import EpsballError, require

_CASTS = ("to", "_to_copy", "type_as")
_RESHAPES = ("view", "reshape", "_unsafe_view")
_SAME_ARGUMENTS: dict[str, Call] = {
    **{name: getattr(F, name) for name in ("conv2d", "linear", "max_pool2d", "scaled_dot_product_attention")},
    **{name: getattr(F, name) for name in ("relu", "relu6", "hardtanh", "leaky_relu", "gelu", "silu", "mish")},
    **{name: getattr(F, name) for name in ("hardswish", "hardsigmoid")},
    **{name: getattr(torch, name) for name in ("softmax", "sigmoid", "argmax")},
}
_REWRITTEN: dict[str, Call] = {
    "round": lambda values, **_: values,
    "detach": lambda values: values,
    "_softmax": lambda values, dim, _: torch.softmax(values, dim),
    "batch_norm": lambda x, weight, bias, mean, var, _, __, eps, *___: F.batch_norm(
        x, mean, var, weight, bias, eps=eps
    ),
    "_native_batch_norm_legit_no_training": lambda x, weight, bias, mean, var, _, eps: F.batch_norm(
        x, mean, var, weight, bias, eps=eps
    ),
    "quantize_per_tensor": lambda x, scale, zero, low, high, _: (x / scale + zero).clamp(low, high),
    "dequantize_per_tensor": lambda x, scale, zero, *_, **__: (x - zero) * scale,
}


def twin_of(run: Callable[[Tensor], Tensor], example: Tensor) -> nn.Module:
    """`example` is one batch as `run` takes it. The twin takes floats on the same scale."""
    # In inference mode, kernels such as conv2d arrive whole.
    with torch.inference_mode(), optimized_execution(False), _Recorder(example) as recorder:
        output = run(example)
    graph: Graph = recorder.graph(output)
    batch = len(example)
    other = torch.cat([example, example.flip(-1), example.flip(-2)]).float()
    with suppress(RuntimeError, IndexError), torch.no_grad():
        together = graph(other).reshape(len(other), -1).float()
        if agree(together, in_fixed_batches(graph, other, batch).float()):
            return graph
    return _InFixedBatches(graph, batch)


class _InFixedBatches(nn.Module):
    """For a graph that mixes its batch axis with others in a way that cannot be followed."""

    def __init__(self, graph: Graph, batch: int) -> None:
        super().__init__()
        self.graph = graph
        self._batch = batch

    def forward(self, images: Tensor) -> Tensor:
        return in_fixed_batches(self.graph, images, self._batch)


class _Recorder(TorchDispatchMode):
    """Keeps the kernels that depend on the input. Whatever else they read is a constant."""

    def __init__(self, example: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._names = {id(example): INPUT}
        self._held = [example]  # so that no id is used twice
        self._constants: dict[Name, Tensor] = {}
        self._steps: list[Step] = []
        self._without_gradient: list[str] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports the compiler, which takes a second

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        made = list(tensors_in(result))
        if made and any(id(tensor) in self._names for tensor in tensors_in((args, kwargs))):
            if func.namespace == "quantized":
                self._without_gradient.append(func.name())
            call, args, kwargs = self._translated(func, args, kwargs, made[0])
            args, kwargs = map_tensors(self._name, (args, kwargs))
            results = tuple(Name(f"{len(self._steps)}.{index}") for index in range(len(made)))
            self._steps.append(Step(call, args, kwargs or {}, results))
            self._names |= {id(tensor): name for tensor, name in zip(made, results, strict=True)}
            self._held += made
        return result

    def graph(self, output: Tensor) -> Graph:
        def plain(constant: Tensor) -> Tensor:
            """Outside inference mode, so that a gradient can pass it."""
            return constant.to(torch.float32 if constant.is_floating_point() else constant.dtype, copy=True)

        if self._without_gradient:
            raise EpsballError(f"the operator {self._without_gradient[0]} has no gradient")
        require(id(output) in self._names, "its output is computed outside torch's kernels")
        constants = {name: plain(constant) for name, constant in self._constants.items()}
        return Graph(self._steps, constants, self._names[id(output)])

    def _name(self, tensor: Tensor) -> Any:
        if id(tensor) in self._names:
            return self._names[id(tensor)]
        self._constants[name := Name(f"constant {id(tensor)}")] = tensor
        return name

    def _translated(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Tensor
    ) -> tuple[Call, tuple[Any, ...], dict[str, Any]]:
        """The call that takes this kernel's place, and its arguments."""
        whole_name = func.overloadpacket.__name__
        name = whole_name.removesuffix("_")
        if name in _CASTS:
            keeps_floats = args[0].is_floating_point() and result.dtype != torch.bool
            dtype = torch.float32 if keeps_floats or result.is_floating_point() else result.dtype
            return partial(_cast, dtype=dtype), args[:1], {}
        if name in _RESHAPES and len(args) == 2 and not isinstance(args[1], torch.dtype):
            return partial(_reshaped, before=args[0].shape, after=result.shape), args[:1], {}
        if name == "expand" and result.ndim == args[0].ndim:
            sizes = [-1 if old == new else new for old, new in zip(args[0].shape, result.shape, strict=True)]
            return func, (args[0], sizes), {}
        if name in ("cat", "concat", "concatenate"):
            return _joined, args, kwargs
        if name in ("convolution", "_convolution") and result.ndim == 4 and not args[6]:
            return F.conv2d, (*args[:6], args[8]), {}
        if name in ("matmul", "mm") and args[1].ndim == 2 and id(args[1]) not in self._names:
            return F.linear, (args[0], args[1].T.float()), {}
        if name == "addmm" and not kwargs and args[0].ndim == 1 and id(args[2]) not in self._names:
            return F.linear, (args[1], args[2].T, args[0]), {}
        if name != whole_name and name not in _SAME_ARGUMENTS | _REWRITTEN:
            # In place, it could overwrite a constant. Only an assignment has to reach the tensor that it is a view of.
            func = func if name in ("copy", "fill", "index_put") else getattr(torch.ops.aten, name, func)
        return _SAME_ARGUMENTS.get(name) or _REWRITTEN.get(name) or func, args, kwargs


def _cast(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values if values.is_floating_point() and dtype != torch.bool else values.to(dtype)


def _reshaped(values: Tensor, before: Sequence[int], after: Sequence[int]) -> Tensor:
    """The axis that has grown with the batch becomes the one that starts at the same place."""
    grown = next((axis for axis, size in enumerate(values.shape) if size != before[axis]), None)
    if grown is None:
        return values.reshape(after)
    start = math.prod(before[:grown])
    starts = [math.prod(after[:axis]) for axis in range(len(after))]
    axis = starts.index(start) if start in starts else sum(one < start for one in starts) - 1
    return values.reshape(*after[:axis], -1, *after[axis + 1 :])


def _joined(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    """A constant, such as a class token, is repeated for each image."""
    if dim % parts[0].ndim == 0:
        return torch.cat(list(parts))
    rows = len(next((part for part in parts if not isinstance(part, nn.Parameter)), parts[0]))
    return torch.cat([part if len(part) == rows else part[:1].expand(rows, *part.shape[1:]) for part in parts], dim)
