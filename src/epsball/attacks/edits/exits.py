"""Reading a prediction from every block (Naseer et al., 2022)."""

from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from epsball.attacks.edits.heads import Heads
from epsball.attacks.objective import Exits, JobData
from epsball.models.fast.model import FastModel
from epsball.models.scores import agree
from epsball.runtime.messages import EpsballError


def read_blocks(fast_model: FastModel, images: Tensor, pooled: bool = True) -> tuple[Tensor, Tensor | None]:
    """The logits of each block that fits the model's own head, and every block's features, as [blocks, images, ...].

    Where all blocks fit, the features are the input of that head. Elsewhere they are averaged over the image,
    normalised, and padded to one width.
    """
    blocks = fast_model.blocks
    with blocks.exits() as seen:
        logits = fast_model(images).unflatten(0, (-1, len(images)))
    if not pooled:
        return logits, None
    if len(logits) == len(seen.outputs) and seen.features is not None:
        return logits, seen.features.to(logits.dtype).unflatten(0, logits.shape[:2])
    means = [out.movedim(blocks.channel_axis(out), -1).unsqueeze(1).flatten(1, -2).mean(1) for out in seen.outputs]
    widest = max(mean.shape[1] for mean in means)
    normalised = (F.layer_norm(mean.to(logits.dtype), mean.shape[1:]) for mean in means)
    return logits, torch.stack([F.pad(mean, (0, widest - mean.shape[1])) for mean in normalised])


def _obstacle_to_reading(fast_model: FastModel) -> str | None:
    if fast_model.blocks.obstacle:
        return fast_model.blocks.obstacle
    examples = fast_model.classifier.examples
    with suppress(RuntimeError):
        logits, _ = read_blocks(fast_model, examples)
        if fast_model.capabilities.random or agree(logits[-1], fast_model(examples), 0.05):
            return None
    return (
        f"se and tr cannot read the blocks of {fast_model.name}: what follows them does not treat each row on its own."
    )


@dataclass(frozen=True)
class SelfEnsemble(Exits):
    """Classifies every block's output with the model's own head; in a model with stages, those of the last.

    The loss is of the mean logits, as in Lyu et al. (2024). `combine="losses"` is that of Naseer et al. (2022).
    """

    def obstacle(self, fast_model: FastModel) -> str | None:
        if obstacle := _obstacle_to_reading(fast_model):
            return obstacle
        if len(self.read(fast_model, fast_model.classifier.examples)) == 1:
            return f"Only the last block of {fast_model.name} fits its head, so se adds nothing. Use tr."
        return None

    def read(self, fast_model: FastModel, images: Tensor) -> Tensor:
        return read_blocks(fast_model, images, pooled=False)[0]


@dataclass(frozen=True)
class TokenRefinement(SelfEnsemble):
    """Classifies every block's output with a head trained for that block.

    The loss is equation 7 of Lyu et al. (2024), and `combine="gradients"` their Algorithm 1. They do not describe
    the heads. Ours are linear, on the pooled features.
    """

    combine: str = "losses"
    heads: tuple[Heads, ...] = ()
    """For each member of the source. Without them, a job fits some to the model's own output on its images."""

    def fitted(self, data: JobData) -> "TokenRefinement":
        return replace(self, heads=data.heads(self.heads))

    def obstacle(self, fast_model: FastModel) -> str | None:
        too_few = f"tr needs two blocks or more in {fast_model.name}."
        return _obstacle_to_reading(fast_model) or (too_few if len(fast_model.blocks.modules) < 2 else None)

    def read(self, fast_model: FastModel, images: Tensor) -> Tensor:
        logits, features = read_blocks(fast_model, images)
        if not self.heads or features is None:
            raise EpsballError("tr needs fitted heads.")
        return torch.cat([self.heads[fast_model.place](features[:-1]), logits[-1:]])
