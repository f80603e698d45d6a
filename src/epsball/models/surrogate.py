"""The fast stand-in that attacks take their gradients from."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from epsball.messages import EpsballError, first_line, note, warn
from epsball.models.blocks import Blocks, find_blocks
from epsball.models.classifier import Classifier
from epsball.models.routes import Routes
from epsball.models.runtime import is_out_of_memory, pick_dtype
from epsball.models.scores import agree

_PASSES_PER_RANDOM_GRADIENT = 20
_LOW_PRECISION_TOLERANCE = 0.25


class Surrogate:
    """A classifier with frozen weights, folded BatchNorm, and low precision where that is faster.

    It caches weights, so `refresh` it after the model changes.
    """

    def __init__(self, classifier: Classifier, precision: str = "auto", place: int = 0) -> None:
        self.classifier, self.place = classifier, place
        """`place` is its index among the members of an ensemble."""
        self.samples = _PASSES_PER_RANDOM_GRADIENT if classifier.random else 1
        self._bridged = False
        self._trial: tuple[Tensor, Tensor] | None = None
        self._members = tuple(Surrogate(one, precision, index) for index, one in enumerate(classifier.members))
        self._routes: tuple[Routes, ...] = ()
        self.dtype: torch.dtype = self._members[0].dtype if self._members else classifier.dtype
        if not self._members:
            self._tune(pick_dtype(precision, classifier.device))

    def _tune(self, wanted: torch.dtype) -> None:
        classifier = self.classifier
        tunable = classifier.dtype == torch.float32 and isinstance(classifier.model.network, nn.Module)
        for dtype in dict.fromkeys([wanted, torch.float32] if tunable else []):
            self.dtype = dtype
            self._routes = (classifier.packed.routes(dtype, classifier.folds, classifier.head),)
            if self._is_faithful():
                return
            note(f"{classifier.model.name} gives other answers on the tuned {dtype} path, so that is not used.")
        self.dtype, self._routes, self._trial = classifier.dtype, (), None

    def __call__(self, images: Tensor) -> Tensor:
        """Full-precision logits from one pass."""
        if self._members:
            images = self.classifier.model.defended(images)
            return torch.stack([member(images) for member in self._members]).mean(0)
        modes: list[AbstractContextManager[object]] = [*self._routes]
        if self.dtype != self.classifier.dtype:
            modes.append(torch.autocast(self.classifier.device.type, self.dtype, cache_enabled=False))
        if self._bridged and images.requires_grad:
            return self.classifier.logits(images.detach(), *modes, _Bridge(images))
        return self.classifier.logits(images, *modes)

    @property
    def members(self) -> tuple["Surrogate", ...]:
        return self._members or (self,)

    def refresh(self) -> None:
        """Takes up the model's current weights."""
        for member in self.members:
            for routes in member._routes:
                routes.forget()

    @cached_property
    def blocks(self) -> Blocks:
        return find_blocks(self.classifier.model)

    @cached_property
    def differentiable(self) -> bool:
        """Whether gradients reach the image. Asking also repairs a break in the model's preprocessing."""
        if self._members:
            return all(member.differentiable for member in self._members)
        gradient = None
        for example in self.classifier.examples.split(1):  # one image may have a zero gradient by chance
            gradient = self._gradient_at(example)
            if gradient is not None and gradient.nan_to_num().any():
                return True
        self._bridged = True
        repaired = self._gradient_at(self.classifier.example)
        self._bridged = repaired is not None and bool(repaired.nan_to_num().any())
        if self._bridged:
            warn(
                f"{self.classifier.model.name} has zero or broken gradients before its first layer, as from rounding "
                "or detaching its input. Attacks pass the gradient straight through that step."
            )
        return self._bridged or gradient is not None

    def _gradient_at(self, example: Tensor) -> Tensor | None:
        """None where the model has no gradient. If the tuned path fails, the plain model takes over."""
        name = self.classifier.model.name
        try:
            return self._backward_from(example)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            if self._routes:
                note(f"The tuned path cannot take gradients of {name}, so the plain model is used.")
                self.dtype, self._routes = self.classifier.dtype, ()
                return self._gradient_at(example)
            if "derivative for" in str(error) and "not implemented" in str(error):
                return None
            raise EpsballError(
                f"The backward pass of {name} fails with {type(error).__name__}: {first_line(error)}"
            ) from error

    def _backward_from(self, example: Tensor) -> Tensor | None:
        recorded, self._trial = self._trial, None
        try:
            images, logits = recorded or self._recorded(example)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            return None  # it refuses images that ask for a gradient, as NumPy does
        if not logits.requires_grad:
            return None
        with torch.enable_grad():
            top = logits.topk(2).values
            return torch.autograd.grad((top[:, 0] - top[:, 1]).sum(), images, allow_unused=True)[0]

    def _recorded(self, example: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            images = example.clone().requires_grad_()
            return images, self(images)

    def _is_faithful(self) -> bool:
        """Its pass also serves `differentiable`, which counts in a job of a few images."""
        self._trial = None
        try:
            with suppress(RuntimeError):
                self._trial = self._recorded(self.classifier.example)
            with torch.no_grad():
                logits = self._trial[1].detach() if self._trial else self(self.classifier.example)
        except Exception:  # the plain model has run, so whatever failed is the tuned path's
            return False
        tolerance = 1e-3 if self.dtype == torch.float32 else _LOW_PRECISION_TOLERANCE
        return self.classifier.random or agree(logits, self.classifier.example_logits, tolerance)


class _Bridge(TorchFunctionMode):
    """Treats everything before the first layer as the identity in the backward pass (Athalye et al., 2018)."""

    def __init__(self, images: Tensor) -> None:
        super().__init__()
        self._link: Tensor | None = images - images.detach()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if self._link is not None and func in (F.conv2d, F.linear):
            link, self._link, inputs = self._link, None, args[0]
            torch.set_grad_enabled(True)  # in case the model's own forward turned it off
            if inputs.ndim == 4 and inputs.shape[1] == link.shape[1]:
                link = F.interpolate(link, inputs.shape[-2:], mode="bilinear")
            if link.numel() == inputs.numel():
                args = (inputs + link.reshape(inputs.shape).to(inputs.device), *args[1:])
        return func(*args, **(kwargs or {}))
