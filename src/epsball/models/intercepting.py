"""Seeing and changing the torch calls that a model makes, whatever classes it is made of."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

Call = Callable[..., Any]


class Interceptor(TorchFunctionMode):
    """A context manager, inside which every torch call goes through `intercept`."""

    def __torch_function__(
        self, func: Call, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return self.intercept(func, *args, **(kwargs or {}))

    def intercept(self, func: Call, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


def leaves(value: Any) -> Iterator[Any]:
    """What is inside nested tuples, lists and the values of dicts."""
    if isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def tensors_in(value: Any) -> Iterator[Tensor]:
    return (leaf for leaf in leaves(value) if isinstance(leaf, Tensor))


def map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """The same nesting. A container without tensors is kept as it is, where torch's `tree_map` loses a `Size`."""
    if isinstance(value, Tensor):
        return change(value)
    if not isinstance(value, tuple | list | dict) or next(tensors_in(value), None) is None:
        return value
    if isinstance(value, dict):
        return {key: map_tensors(change, item) for key, item in value.items()}
    items = [map_tensors(change, item) for item in value]
    return value._make(items) if hasattr(value, "_make") else type(value)(items)
