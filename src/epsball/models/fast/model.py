"""The fast stand-in that attacks take their gradients from."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from epsball.models.blocks import Blocks, find_blocks
from epsball.models.borrowing import Mode
from epsball.models.capabilities import Capabilities
from epsball.models.classifier import Classifier
from epsball.models.fast.mode import FastOpsMode
from epsball.models.model import mean_logits
from epsball.models.repair.finding import Repair

_EOT_SAMPLES = 20


@dataclass(frozen=True, eq=False)
class FastModel:
    """A classifier with frozen weights, folded BatchNorm, and low precision where that is faster. `tune` makes one."""

    classifier: Classifier
    capabilities: Capabilities
    dtype: torch.dtype
    mode: FastOpsMode | None = None
    repair: Repair | None = None
    """For a model whose own gradients are missing or misleading."""
    second_opinion: "FastModel | None" = None
    """The same model with the other of its own and the repaired gradient, if both are of some use."""
    ensemble: tuple["FastModel", ...] = ()
    place: int = 0
    """Its index among the members of an ensemble."""
    guide: "FastModel | None" = None
    """Other models in its place. If it offers gradients, they are the guide's, and its logits are still its own."""
    is_guess: bool = False
    """Its gradients are another model's, which is not known to be close."""

    def __call__(self, images: Tensor) -> Tensor:
        """Full-precision logits from one pass."""
        classifier = self.classifier
        if self.ensemble:
            return mean_logits(self.ensemble, classifier.model.prepared(images))
        if self.guide is not None and self.capabilities.offers("gradients"):
            with torch.no_grad():
                own = classifier.exact_logits(images.detach())
            return _with_gradient_of(self.guide(images), own) if images.requires_grad else own
        modes: list[Mode] = [] if self.mode is None else [self.mode]
        if self.dtype != classifier.dtype:
            modes.append(torch.autocast(classifier.device.type, self.dtype, cache_enabled=False))
        if self.repair is not None:
            return self.repair.logits(classifier, images, *modes)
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


def _with_gradient_of(guided: Tensor, values: Tensor) -> Tensor:
    return values + (guided - guided.detach()).nan_to_num(0, 0, 0)
