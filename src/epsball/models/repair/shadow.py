"""The derivative of what a model computes, whatever it tells autograd.

The model only ever holds tensors without a graph. Each that comes from the images has a shadow that has one, and
every call runs on the shadows. So `detach`, `no_grad`, inference mode, hooks and a custom backward all have no effect.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from epsball.models.borrowing import Mode
from epsball.models.classifier import Classifier
from epsball.models.intercepting import Call, Interceptor, map_tensors, tensors_in


class Site(NamedTuple):
    """Names a float tensor of a pass, in the same way for any batch."""

    call: str
    """The one that returned it, or `FROM_OUTSIDE`."""
    shape: tuple[int, ...]
    """Without its first axis."""
    occurrence: int


FROM_OUTSIDE = "a value from outside torch"
IMAGES = Site("the images", (), 0)


@dataclass(frozen=True)
class Bridge:
    """Gives a tensor the gradient of a stand-in that is computed from an earlier one (Athalye et al., 2018)."""

    source: Site
    stand_in: Callable[[Tensor], Tensor]


class Shadow(Interceptor):
    """For one pass."""

    def __init__(self, bridges: Mapping[Site, Bridge], wanted: Site | None = None, drops_nans: bool = False) -> None:
        self._drops_nans = drops_nans
        self._bridges = bridges
        self._needed = {wanted, *(bridge.source for bridge in bridges.values())}
        self.kept: dict[Site, Tensor] = {}
        """Copies at the `wanted` site and the bridges' sources, since the model may change its own in place."""
        self._occurrences: Counter[tuple[object, ...]] = Counter()
        self._shadows: dict[object, Tensor] = {}
        self._seen: dict[object, Tensor] = {}  # holding the tensors keeps their keys unique

    def logits(self, classifier: Classifier, images: Tensor, *modes: Mode) -> Tensor:
        self._follow(IMAGES, images, images)
        plain = images.detach()
        with ExitStack() as stack:
            for mode in (torch.no_grad(), *modes, self):
                stack.enter_context(mode)
            logits = classifier.logits(plain)
        return self._shadows.get(memory_of(logits), logits)

    def intercept(self, func: Call, /, *args: Any, **kwargs: Any) -> Any:
        name = getattr(func, "__name__", "")
        with torch.inference_mode(False):
            if name == "__setitem__":
                return self._assign(*args)
            arguments = map_tensors(self._shadow_of, (args, kwargs))
            followed = [tensor for tensor in tensors_in(arguments) if self._is_shadow(tensor)]
            self.before(func, arguments, followed)
            result = _call(func, arguments, with_graph=bool(followed))
            return map_tensors(lambda tensor: self._returned(name, tensor, bool(followed)), result)

    def before(self, func: Call, arguments: Any, followed: list[Tensor]) -> None:
        """A hook that sees each call, and those of its arguments that come from the images."""

    def at(self, site: Site, tensor: Tensor, is_followed: bool) -> Tensor | None:
        """The tensor's shadow, if it is to have one."""
        if (bridge := self._bridges.get(site)) and (source := self.kept.get(bridge.source)) is not None:
            stand_in = bridge.stand_in(source)
            if stand_in.requires_grad and stand_in.numel() == tensor.numel():
                carried: Tensor = _Carry.apply(stand_in.reshape(tensor.shape).to(tensor), tensor.detach())
                return carried
        return tensor if is_followed else None

    def _shadow_of(self, tensor: Tensor) -> Tensor:
        if not _is_plain_float(tensor):
            return tensor.clone() if tensor.is_inference() else tensor
        if memory_of(tensor) not in self._seen:
            self._arrive(FROM_OUTSIDE, tensor, tensor.clone() if tensor.is_inference() else tensor, False)
        shadow = self._shadows.get(memory_of(tensor), tensor)
        return shadow.clone() if shadow.is_inference() else shadow

    def _returned(self, name: str, tensor: Tensor, from_images: bool) -> Tensor:
        if not _is_plain_float(tensor):
            return tensor
        is_followed = from_images and tensor.requires_grad
        if is_followed and self._drops_nans and tensor.grad_fn is not None:
            tensor.grad_fn.register_hook(_without_nans)
        if not is_followed and (alias := self._shadows.get(memory_of(tensor))) is not None:  # as from `detach`
            tensor, is_followed = alias, True
        shadow = self._arrive(name, tensor, tensor, is_followed)
        return tensor if shadow is None else shadow.detach()

    def _arrive(self, name: str, held: Tensor, tensor: Tensor, is_followed: bool) -> Tensor | None:
        kind = (name, tuple(tensor.shape[1:]))
        site = Site(*kind, self._occurrences[kind])
        self._occurrences[kind] += 1
        self._seen[memory_of(held)] = held
        if (shadow := self.at(site, tensor, is_followed)) is not None:
            self._follow(site, held, shadow)
        elif site in self._needed:
            self.kept[site] = tensor.clone()
        return shadow

    def _follow(self, site: Site, held: Tensor, shadow: Tensor) -> None:
        for tensor in (held, shadow):
            self._seen[memory_of(tensor)] = tensor
            if shadow.requires_grad:
                self._shadows[memory_of(tensor)] = shadow
        if site in self._needed:
            self.kept[site] = shadow.clone()

    def _is_shadow(self, tensor: Tensor) -> bool:
        return _is_plain_float(tensor) and self._shadows.get(memory_of(tensor)) is tensor

    def _assign(self, destination: Tensor, index: Any, value: Any) -> None:
        """A tensor that is filled from outside torch, often an image at a time, is new when it is next read."""
        if isinstance(value, Tensor) and _is_plain_float(value):
            value = self._shadows.get(memory_of(value), value)
        if not _is_plain_float(destination):
            destination[index] = value
        elif isinstance(value, Tensor) and value.ndim and not value.requires_grad:
            destination.detach()[index] = value
            self._shadows.pop(memory_of(destination), None)
            self._seen[object()] = self._seen.pop(memory_of(destination), destination)
        else:
            shadow = self._shadows.get(memory_of(destination), destination.detach())
            shadow[index] = value
            self._follow(Site("__setitem__", (), 0), destination, shadow)


def memory_of(tensor: Tensor) -> object:
    """Aliases share it."""
    return id(tensor.untyped_storage()), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _without_nans(gradients: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
    """Before they are added to other calls' gradients. A branch that `where` leaves out can give 0 times infinity."""
    return tuple(None if gradient is None else gradient.nan_to_num(0, 0, 0) for gradient in gradients)


def _is_plain_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.layout == torch.strided and not isinstance(tensor, nn.Parameter)


def _call(func: Call, arguments: Any, with_graph: bool) -> Any:
    """What cannot take a tensor with a graph, such as NumPy, and what only asks about one, get it without."""
    if with_graph:
        try:
            result = func(*arguments[0], **arguments[1])
            if getattr(func, "__name__", "") != "__get__" or isinstance(result, Tensor):
                return result
        except RuntimeError:
            pass
        arguments = map_tensors(Tensor.detach, arguments)
    with torch.no_grad():
        return func(*arguments[0], **arguments[1])


class _Carry(torch.autograd.Function):
    """`values`, with the gradient of `stand_in`."""

    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, values: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
