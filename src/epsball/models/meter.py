"""Counting the images that a model is asked about, for a job with a limit on them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from epsball.models.model import Model, scores_in
from epsball.runtime.messages import EpsballError

Memory = Callable[[Tensor, Callable[[Tensor], Tensor]], Tensor]
"""Answers for some images, and asks the given function about those that it does not know."""


class Meter(nn.Module):
    """A network as a black box: nothing inside it can be seen or differentiated."""

    def __init__(self, network: Callable[[Tensor], Any], limit: int, images: int, checks: int) -> None:
        super().__init__()
        self.network = network
        self.limit = limit
        """For each image."""
        self.images = images
        self.checks = checks
        """The calls that are set aside for finding out about the model."""
        self.calls = 0
        self.booked = 0
        """The calls that some image's record holds already."""
        self.memory: Memory | None = None

    def forward(self, images: Tensor) -> Tensor:
        if self.calls + len(images) > self.limit * self.images:
            raise EpsballError(f"The limit of {self.limit} queries for each image has been used up. Allow more.")
        self.calls += len(images)
        with torch.no_grad(), torch._C.DisableTorchFunction():
            return self._ask(images) if self.memory is None else self.memory(images, self._ask)

    def _ask(self, images: Tensor) -> Tensor:
        return scores_in(self.network(images.detach()))


def metered(model: Model, limit: int, images: int, checks: int) -> Model:
    counted = model.with_network(Meter(model.network, limit, images, checks))
    counted.normalisation_is_guess = False  # a contest would take hundreds of calls
    return counted
