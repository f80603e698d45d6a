"""Adam (Kingma and Ba, 2015) for a search's state. torch's own could not drop an image's row."""

from dataclasses import dataclass

import torch
from torch import Tensor

_BETA_1, _BETA_2 = 0.9, 0.999


@dataclass
class Adam:
    mean: Tensor
    square: Tensor

    @classmethod
    def like(cls, images: Tensor) -> "Adam":
        return cls(torch.zeros_like(images), torch.zeros_like(images))

    def update(self, gradient: Tensor, step: int) -> tuple[Tensor, Tensor]:
        """The gradient's running mean and root mean square, without their bias. Steps count from 1."""
        self.mean.lerp_(gradient, 1 - _BETA_1)
        self.square.lerp_(gradient.square(), 1 - _BETA_2)
        return self.mean / (1 - _BETA_1**step), (self.square / (1 - _BETA_2**step)).sqrt_().add_(1e-8)
