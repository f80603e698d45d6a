"""The unmodified model, whose fp32 answer is every verdict."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from epsball.core.batch import reads_at_once
from epsball.core.losses import NO_ANSWER, predictions
from epsball.models.borrowing import BorrowedModel, Mode
from epsball.models.capabilities import Capabilities
from epsball.models.fast.packing import Packed
from epsball.models.fast.trace import Anatomy
from epsball.models.meter import Meter
from epsball.models.model import Model
from epsball.models.scores import OutputFormat
from epsball.models.shipped.network import Shipped
from epsball.runtime.devices import halved, unless_out_of_memory

VOTES = 25
"""Passes per verdict for a model whose output is random."""


@dataclass(eq=False, kw_only=True)
class Classifier:
    """A model in eval mode and full precision, for the length of one job. `diagnose` makes one."""

    model: Model
    borrowed: BorrowedModel
    output: OutputFormat
    anatomy: Anatomy
    capabilities: Capabilities
    """As far as forward passes show them. Those of a `FastModel` also say whether there are gradients."""
    members: tuple["Classifier", ...]
    """Those of an ensemble, each with its own handling of probabilities and randomness."""
    helper: "Classifier | None" = None
    """The model's helpers, as one."""
    examples: Tensor
    """The one or two images that the model was diagnosed on."""
    example_logits: Tensor
    """Of the first of them."""
    packed: Packed
    exact_modes: tuple[Mode, ...] = ()
    """Faster kernels that give the model's own answer."""
    full_batch_size: int
    batch_size: int
    """Lower than the full one, once memory has run out."""

    @property
    def device(self) -> torch.device:
        return self.borrowed.device

    @property
    def dtype(self) -> torch.dtype:
        return self.borrowed.dtype

    @property
    def classes(self) -> int:
        return self.output.classes

    @property
    def has_guide(self) -> bool:
        """Whether its gradients would come from another model."""
        return self.helper is not None or isinstance(self.model.network, Shipped)

    @property
    def meter(self) -> Meter | None:
        """In a job with a limit on its queries."""
        return self.model.network if isinstance(self.model.network, Meter) else None

    @property
    def example(self) -> Tensor:
        return self.examples[:1]

    def place(self, images: Tensor) -> Tensor:
        return self.borrowed.place(images)

    def in_batches[T](self, count: int, work: Callable[[slice], T], divisible: bool = False) -> list[T]:
        """`work` for each batch of `count` rows. When memory runs out, the batch size is halved for good.

        `divisible` work fills the batch size by itself, however few the rows.
        """
        results: list[T] = []
        start = 0
        while start < count:
            rows = slice(start, min(start + self.batch_size, count))
            with unless_out_of_memory():
                results.append(work(rows))
                start = rows.stop
            if start < rows.stop:
                self.batch_size = halved(self.batch_size if divisible else rows.stop - rows.start, self.model.name)
        return results

    def logits(self, images: Tensor, *modes: Mode) -> Tensor:
        """One pass under the given modes."""
        return self.output.logits(self.borrowed, images, *modes)

    def exact_logits(self, images: Tensor) -> Tensor:
        """One full-precision pass, differentiable if gradients are on."""
        return self.logits(images, *self.exact_modes)

    def logits_in_batches(self, images: Tensor) -> Tensor:
        return torch.cat(self.in_batches(len(images), lambda rows: self.exact_logits(images[rows])))

    @torch.no_grad()
    def verdict(self, images: Tensor) -> Tensor:
        """Scores whose argmax is the model's answer: logits, or for a random model each class's share of the votes."""
        judge = self._votes if self.capabilities.random else self._scores
        parts = self.in_batches(len(images), lambda rows: judge(images[rows]))
        return torch.cat(parts) if parts else images.new_zeros(0, self.classes)

    def predict(self, images: Tensor) -> Tensor:
        """Each image's class, or `NO_ANSWER`."""
        return predictions(self.verdict(images))

    def _scores(self, images: Tensor) -> Tensor:
        is_known = reads_at_once(images) and torch.equal(images, self.example)  # as in a job of one image
        return self.example_logits if is_known else self.exact_logits(images)

    def _votes(self, images: Tensor) -> Tensor:
        """NaN where the commonest outcome is no answer."""
        answers = torch.stack([predictions(self.exact_logits(images)) for _ in range(VOTES)])
        shares = F.one_hot(answers - NO_ANSWER, self.classes + 1).to(self.dtype).mean(0)
        return shares[:, 1:].where(shares.argmax(1, keepdim=True) > 0, torch.nan)
