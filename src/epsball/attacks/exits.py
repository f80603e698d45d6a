"""Reading a prediction from every block (Naseer et al., 2022)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from epsball.attacks.heads import Heads
from epsball.attacks.objective import Exits
from epsball.messages import EpsballError, require
from epsball.models.classifier import agree
from epsball.models.surrogate import Surrogate


def read_blocks(surrogate: Surrogate, images: Tensor) -> tuple[Tensor, Tensor | None]:
    """Each block's logits and pooled features, as [blocks, images, ...], by the model's own norm, pool and head."""
    with surrogate.blocks.exits() as seen:
        logits = surrogate(images)
    shape = (len(surrogate.blocks.modules), len(images))
    features = None if seen.features is None else seen.features.to(logits.dtype).unflatten(0, shape)
    return logits.unflatten(0, shape), features


@dataclass(frozen=True)
class SelfEnsemble(Exits):
    """Classifies every block's output with the model's own head."""

    combine: str = "logits"

    def check(self, surrogate: Surrogate) -> None:
        example, name = surrogate.classifier.examples, surrogate.classifier.model.name
        problem = f"se and tr cannot read the blocks of {name}: what follows them does not treat each row on its own."
        try:
            last = read_blocks(surrogate, example)[0][-1]
        except RuntimeError as error:
            raise EpsballError(problem) from error
        require(surrogate.classifier.random or agree(last, surrogate(example), 0.05), problem)

    def read(self, surrogate: Surrogate, images: Tensor) -> Tensor:
        return read_blocks(surrogate, images)[0]


@dataclass(frozen=True)
class TokenRefinement(SelfEnsemble):
    """Classifies every block's output with a head trained for that block."""

    combine: str = "losses"
    heads: Heads | None = None
    """Without heads, a job fits some to the model's own output on its images."""

    def check(self, surrogate: Surrogate) -> None:
        super().check(surrogate)
        model = surrogate.classifier.model
        require(
            self.heads is None or self.heads.about["model_hash"] == model.fingerprint(),
            f"These heads were fitted to other weights than those of {model.name}. Fit new ones with fit-heads.",
        )

    def read(self, surrogate: Surrogate, images: Tensor) -> Tensor:
        logits, features = read_blocks(surrogate, images)
        if self.heads is None or features is None:
            raise EpsballError("tr needs fitted heads, and a model that ends in a linear layer on pooled features.")
        return torch.cat([self.heads(features[:-1]), logits[-1:]])
