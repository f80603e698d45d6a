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
