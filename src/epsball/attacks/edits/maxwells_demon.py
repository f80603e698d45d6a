"""The Maxwell's Demon attack (Lyu et al., 2024): random masks on what enters each block."""

from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor

from epsball.attacks.edits.backward import BlockEdit
from epsball.attacks.objective import Pass
from epsball.core.grammar import within
from epsball.models.blocks import Site
from epsball.models.fast.model import FastModel
from epsball.runtime.messages import require

_SITES = ("input", "values", "tokens", "channels")
_DEFAULTS = {
    "mixer": ("input", 0.8),
    "vit": ("tokens", 0.8),
    "swin": ("channels", 0.85),
    "convnext": ("channels", 0.85),
    "resnet": ("values", 0.85),
    "other": ("values", 0.96),
}
"""The site and the share kept. Mixers have the paper's, which cuts the skip path and wrecks the attack elsewhere."""


@dataclass(frozen=True)
class MaxwellsDemon(BlockEdit):
    """Zeroes part of what enters each block while the gradient is taken (Lyu et al., 2024).

    Nothing is rescaled. The paper's mask is used on Mixers only; elsewhere ours leaves the skip path alone.
    """

    probability: float = within("[0, 1]", 0.7)
    """The paper's P: the chance that a block is masked, drawn for each image and step."""
    keep: float | None = within("(0, 1]", None)
    """The paper's p: the share that a mask keeps. The default depends on the model's family."""
    site: str = "auto"
    """The block's whole "input" as in the paper, or the "values", "tokens" or "channels" that enter its branches."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.site in ("auto", *_SITES), f"ma's site is auto or one of {', '.join(_SITES)}, not {self.site!r}.")

    def applied(self, surrogate: FastModel, at: Pass) -> AbstractContextManager[object]:
        blocks = surrogate.blocks
        unit, keep = _DEFAULTS[blocks.family]
        unit = unit if self.site == "auto" else self.site
        is_masked = at.rng.at("gate").uniform(len(blocks.modules)) < self.probability
        keeps = torch.where(is_masked, self.keep or keep, 1.0)

        def masked(values: Tensor, site: Site) -> Tensor:
            require(len(values) == len(keeps), "ma needs a model whose blocks see each image once per pass.")
            # Drawn with the channels last, which is how the tuned path stores them.
            *positions, channels = values.movedim(site.channel_axis, -1).shape[1:]
            shape = {"tokens": (*positions, 1), "channels": (*[1] * len(positions), channels)}
            mask = at.rng.at(site.block, site.place).bernoulli(
                keeps[:, site.block], *shape.get(unit, (*positions, channels))
            )
            return values * mask.to(values.dtype).movedim(-1, site.channel_axis)

        return blocks.editing("inputs" if unit == "input" else "branches", masked)
