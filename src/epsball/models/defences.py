"""Preprocessing that stands in front of a model to blunt attacks."""

import io
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from epsball.core.grammar import Bounded, within
from epsball.runtime.messages import require


def _straight_through(images: Tensor, result: Tensor) -> Tensor:
    """The result, with the identity's gradient: a true gradient of zero would only hide the way in."""
    return result + (images - images.detach())


@dataclass(frozen=True)
class Jpeg(Bounded):
    """Compresses and decompresses the image (Guo et al., 2018)."""

    quality: int = within("[1, 100]", 75)

    def __call__(self, images: Tensor) -> Tensor:
        require(images.shape[1] in (1, 3), f"jpeg takes grey or RGB images, not {images.shape[1]} channels.")
        levels = images.detach().mul(255).round_().clamp_(0, 255).to("cpu", torch.uint8).permute(0, 2, 3, 1).numpy()
        for pixels in levels:
            Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0]).save(
                buffer := io.BytesIO(), "jpeg", quality=self.quality
            )
            pixels[:] = np.atleast_3d(np.asarray(Image.open(buffer)))
        return _straight_through(images, torch.from_numpy(levels).permute(0, 3, 1, 2).to(images) / 255)


@dataclass(frozen=True)
class BitDepth(Bounded):
    """Rounds each value to fewer bits (Xu et al., 2018)."""

    depth: int = within("[1, 8]", 4)

    def __call__(self, images: Tensor) -> Tensor:
        top = 2**self.depth - 1
        return _straight_through(images, images.detach().mul(top).round_().div_(top))


@dataclass(frozen=True)
class RandomResize(Bounded):
    """Shrinks each image by a random amount and pads it back at a random place (Xie et al., 2018)."""

    smallest: float = within("(0, 1]", 0.9)

    def __call__(self, images: Tensor) -> Tensor:
        size, across, down = torch.rand(3, len(images), device=images.device, dtype=images.dtype)
        spread = 1 / (self.smallest + (1 - self.smallest) * size)
        rows = [spread, 0 * size, (2 * across - 1) * (spread - 1), 0 * size, spread, (2 * down - 1) * (spread - 1)]
        with torch.autocast(images.device.type, enabled=False):
            grid = F.affine_grid(torch.stack(rows, 1).view(-1, 2, 3), list(images.shape), align_corners=False)
            return F.grid_sample(images, grid, align_corners=False)


Defence = Jpeg | BitDepth | RandomResize

DEFENCES: dict[str, Defence] = {"jpeg": Jpeg(), "bits": BitDepth(), "resize": RandomResize()}
