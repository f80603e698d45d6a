"""The Maxwell's Demon attack (Lyu et al., 2024): random masks on what enters each block."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from epsball.attacks.objective import Edit
from epsball.messages import require
from epsball.models.surrogate import Surrogate
from epsball.rng import Rng

_SITES = {"mixer": "input", "vit": "tokens"}
"""The paper's mask cuts the skip path, which wrecks the attack on a ViT."""


@dataclass(frozen=True)
class MaxwellsDemon(Edit):
    """Zeroes part of what enters each block while the gradient is taken. Nothing is rescaled."""

    probability: float = 0.7
    """The paper's P: the chance that a block is masked, drawn for each image and step."""
    keep: float = 0.8
    """The paper's p: the share of values that a mask keeps."""
    site: str = "auto"
    """The block's whole "input" as in the paper, or after each of its norms, single values ("norms") or "tokens"."""

    def __post_init__(self) -> None:
        require(
            0 <= self.probability <= 1 and 0 < self.keep <= 1, "ma's probability lies in [0, 1], and keep in (0, 1]."
        )
        known = self.site in ("auto", "input", "norms", "tokens")
        require(known, f"ma's site is auto, input, norms or tokens, not {self.site!r}.")

    @contextmanager
    def applied(self, surrogate: Surrogate, rng: Rng) -> Iterator[None]:
        blocks = surrogate.blocks
        site = _SITES[blocks.family] if self.site == "auto" else self.site
        keeps = torch.where(rng.at("gate").uniform(len(blocks.modules)) < self.probability, self.keep, 1.0)
        with ExitStack() as hooks:
            for index, block in enumerate(blocks.modules):
                keep = keeps[:, index]
                if site == "input":
                    hooks.enter_context(block.register_forward_pre_hook(partial(_mask_input, keep, rng.at(index))))
                    continue
                for place, norm in enumerate(blocks.norms(index)):
                    mask_output = partial(_mask_output, keep, rng.at(index, place), site == "tokens")
                    hooks.enter_context(norm.register_forward_hook(mask_output))
            yield


def _masked(tokens: Tensor, keep: Tensor, rng: Rng, whole_tokens: bool) -> Tensor:
    require(len(tokens) == len(keep), "ma needs a model whose blocks see each image once per pass.")
    count, width = tokens.shape[1:]
    if whole_tokens:
        return tokens * rng.bernoulli(keep, count, 1).to(tokens.dtype)
    return tokens * rng.bernoulli(keep, count, width).to(tokens.dtype)


def _mask_input(keep: Tensor, rng: Rng, block: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return (_masked(inputs[0], keep, rng, False), *inputs[1:])


def _mask_output(keep: Tensor, rng: Rng, whole_tokens: bool, norm: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return _masked(output, keep, rng, whole_tokens)
