"""The fast stand-in that attacks take their gradients from."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from epsball.models.blocks import Blocks, find_blocks
from epsball.models.borrowing import Mode
from epsball.models.capabilities import Capabilities
from epsball.models.classifier import Classifier
from epsball.models.fast.mode import FastOpsMode
from epsball.models.intercepting import Call, Interceptor
from epsball.models.model import mean_logits

_EOT_SAMPLES = 20


@dataclass(frozen=True, eq=False)
class FastModel:
    """A classifier with frozen weights, folded BatchNorm, and low precision where that is faster. `tune` makes one."""

    classifier: Classifier
    capabilities: Capabilities
    dtype: torch.dtype
    mode: FastOpsMode | None = None
    passes_straight_through: bool = False
    """The gradient is carried over whatever breaks it before the first layer."""
    ensemble: tuple["FastModel", ...] = ()
    place: int = 0
    """Its index among the members of an ensemble."""

    def __call__(self, images: Tensor) -> Tensor:
        """Full-precision logits from one pass."""
        classifier = self.classifier
        if self.ensemble:
            return mean_logits(self.ensemble, classifier.model.prepared(images))
        modes: list[Mode] = [] if self.mode is None else [self.mode]
        if self.dtype != classifier.dtype:
            modes.append(torch.autocast(classifier.device.type, self.dtype, cache_enabled=False))
        if self.passes_straight_through and images.requires_grad:
            return classifier.logits(images.detach(), *modes, _Bpda(images - images.detach()))
        return classifier.logits(images, *modes)

    @property
    def name(self) -> str:
        return self.classifier.model.name

    @property
    def members(self) -> tuple["FastModel", ...]:
        return self.ensemble or (self,)

    @property
    def eot_samples(self) -> int:
        """The passes that one gradient is the mean of: expectation over transformation (Athalye et al., 2018)."""
        return _EOT_SAMPLES if self.capabilities.random else 1

    @cached_property
    def blocks(self) -> Blocks:
        return find_blocks(self.classifier.model)

    def refresh(self) -> None:
        """Takes up the model's current weights, in place of the cached ones."""
        for member in self.members:
            if member.mode is not None:
                member.mode.forget()


@dataclass(eq=False)
class _Bpda(Interceptor):
    """Treats everything before the first layer as the identity in the backward pass (Athalye et al., 2018)."""

    link: Tensor | None
    """Zeros whose gradient reaches the images. None once the first layer has been passed."""

    def intercept(self, func: Call, /, *args: Any, **kwargs: Any) -> Any:
        if (link := self.link) is None or func not in (F.conv2d, F.linear):
            return func(*args, **kwargs)
        inputs = args[0]
        self.link = None
        torch.set_grad_enabled(True)  # in case the model's own forward turned it off
        if inputs.ndim == 4 and inputs.shape[1] == link.shape[1]:
            link = F.interpolate(link, inputs.shape[-2:], mode="bilinear")
        if link.numel() == inputs.numel():
            inputs = inputs + link.reshape(inputs.shape).to(inputs.device)
        return func(inputs, *args[1:], **kwargs)
