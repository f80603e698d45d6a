"""Reading a prediction from every block (Naseer et al., 2022)."""

from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from epsball.attacks.edits.heads import Heads
from epsball.attacks.objective import Exits
from epsball.models.fast.model import FastModel
from epsball.models.scores import agree
from epsball.runtime.messages import EpsballError


def read_blocks(surrogate: FastModel, images: Tensor, pooled: bool = True) -> tuple[Tensor, Tensor | None]:
    """The logits of each block that fits the model's own head, and every block's features, as [blocks, images, ...].

    Where all blocks fit, the features are the input of that head. Elsewhere they are averaged over the image,
    normalised, and padded to one width.
    """
    blocks = surrogate.blocks
    with blocks.exits() as seen:
        logits = surrogate(images).unflatten(0, (-1, len(images)))
    if not pooled:
        return logits, None
    if len(logits) == len(seen.outputs) and seen.features is not None:
        return logits, seen.features.to(logits.dtype).unflatten(0, logits.shape[:2])
    means = [out.movedim(blocks.channel_axis(out), -1).unsqueeze(1).flatten(1, -2).mean(1) for out in seen.outputs]
    widest = max(mean.shape[1] for mean in means)
    normalised = (F.layer_norm(mean.to(logits.dtype), mean.shape[1:]) for mean in means)
    return logits, torch.stack([F.pad(mean, (0, widest - mean.shape[1])) for mean in normalised])


def _obstacle_to_reading(surrogate: FastModel) -> str | None:
    if surrogate.blocks.obstacle:
        return surrogate.blocks.obstacle
    examples = surrogate.classifier.examples
    with suppress(RuntimeError):
        logits, _ = read_blocks(surrogate, examples)
        if surrogate.capabilities.random or agree(logits[-1], surrogate(examples), 0.05):
            return None
    name = surrogate.name
    return f"se and tr cannot read the blocks of {name}: what follows them does not treat each row on its own."


@dataclass(frozen=True)
class SelfEnsemble(Exits):
    """Classifies every block's output with the model's own head; in a model with stages, those of the last."""

    combine: str = "logits"

    def obstacle(self, surrogate: FastModel) -> str | None:
        if obstacle := _obstacle_to_reading(surrogate):
            return obstacle
        if len(self.read(surrogate, surrogate.classifier.examples)) == 1:
            return f"Only the last block of {surrogate.name} fits its head, so se adds nothing. Use tr."
        return None

    def read(self, surrogate: FastModel, images: Tensor) -> Tensor:
        return read_blocks(surrogate, images, pooled=False)[0]


@dataclass(frozen=True)
class TokenRefinement(SelfEnsemble):
    """Classifies every block's output with a head trained for that block."""

    combine: str = "losses"
    heads: tuple[Heads, ...] = ()
    """For each member of the source. Without them, a job fits some to the model's own output on its images."""

    def obstacle(self, surrogate: FastModel) -> str | None:
        too_few = f"tr needs two blocks or more in {surrogate.name}."
        return _obstacle_to_reading(surrogate) or (too_few if len(surrogate.blocks.modules) < 2 else None)

    def read(self, surrogate: FastModel, images: Tensor) -> Tensor:
        logits, features = read_blocks(surrogate, images)
        if not self.heads or features is None:
            raise EpsballError("tr needs fitted heads.")
        return torch.cat([self.heads[surrogate.place](features[:-1]), logits[-1:]])
