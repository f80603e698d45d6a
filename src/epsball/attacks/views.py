"""Random changes to the input, which keep an attack from fitting one model too closely."""

from dataclasses import dataclass

import torch
from torch import Tensor

from epsball.attacks.objective import View
from epsball.attacks.resampling import resample, shrink_matrix
from epsball.messages import require
from epsball.rng import Rng


@dataclass(frozen=True)
class DiverseInputs(View):
    """Shrinks the image and pads it back at a random place (Xie et al., 2019)."""

    probability: float = 0.5
    smallest: float = 0.9

    def __post_init__(self) -> None:
        require(0 <= self.probability <= 1 and 0 < self.smallest <= 1, "di's probability and smallest lie in (0, 1].")

    def __call__(self, images: Tensor, rng: Rng) -> Tensor:
        height, width = images.shape[-2:]
        rows, columns, top, left = self.draw(height, width, rng)
        down, across = shrink_matrix(height, rows, top, images.dtype), shrink_matrix(width, columns, left, images.dtype)
        return resample(images, down, across)

    def draw(self, height: int, width: int, rng: Rng) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Each image's new height and width, and its top and left margins."""
        least = max(int(width * self.smallest), 1)
        columns = least + rng.at("size").integers(max(width - least, 1))
        columns = torch.where(rng.at("apply").uniform() < self.probability, columns, width)
        rows = ((columns * height + width // 2) // width).clamp_min(1)
        return rows, columns, rng.at("top").integers(height - rows + 1), rng.at("left").integers(width - columns + 1)
