"""Views that resize the whole image, which keeps an attack from fitting one model too closely."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from epsball.attacks.objective import Pass, View
from epsball.attacks.views.resampling import centres, resample, shrink_matrix, tent_matrix, turned, warp
from epsball.core.grammar import within
from epsball.core.rng import Rng
from epsball.runtime.messages import require


@dataclass(frozen=True)
class DiverseInputs(View):
    """Shrinks the image and pads it back at a random place (Xie et al., 2019).

    Unlike in the paper, the size is kept, and each image has its own draw.
    """

    probability: float = within("[0, 1]", 0.5)
    smallest: float = within("(0, 1]", 0.9)

    def __call__(self, images: Tensor, at: Pass) -> Tensor:
        return self.shrunk(images, at.rng, self.smallest)

    def shrunk(self, images: Tensor, rng: Rng, smallest: float | Tensor) -> Tensor:
        height, width = images.shape[-2:]
        rows, columns, top, left = self.draw(height, width, rng, smallest)
        down = shrink_matrix(height, rows, top, images.dtype)
        return resample(images, down, shrink_matrix(width, columns, left, images.dtype))

    def draw(self, height: int, width: int, rng: Rng, smallest: float | Tensor) -> tuple[Tensor, ...]:
        """Each image's new height and width, and its top and left margins."""
        least = (torch.full_like(rng.keys, width) * smallest + 1e-4).long().clamp_min(1)
        columns = least + rng.at("size").integers((width - least).clamp_min(1))
        columns = torch.where(rng.at("apply").uniform() < self.probability, columns, width)
        rows = ((columns * height + width // 2) // width).clamp_min(1)
        return rows, columns, rng.at("top").integers(height - rows + 1), rng.at("left").integers(width - columns + 1)


@dataclass(frozen=True, kw_only=True)
class DiversityEnsemble(View):
    """Averages the logits of copies that may shrink further and further (Zou et al., 2020).

    Each copy is resized once.
    """

    copies: int = 5
    largest: float = within("[1, inf)", 1.66)
    """The most that the last copy's side is divided by."""

    fuses_logits = True

    def __call__(self, images: Tensor, at: Pass) -> Tensor:
        return DiverseInputs(1).shrunk(images, at.rng, 1 / (1 + (self.largest - 1) * (at.copy + 1) / self.copies))


@dataclass(frozen=True)
class Zoom(View):
    """Zooms in or out on a random place, with some stretch, blur and mirroring.

    It is our own: one antialiased resampling.
    """

    smallest: float = 0.6
    largest: float = 1.6
    stretch: float = 1.3
    """The most by which one side's zoom exceeds the common one."""
    bend: float = 0.0
    """How far rows and columns drift along a wave, as a share of the side."""
    blur: float = 1.0
    """The most by which the resampling filter is widened."""
    mirror: bool = False

    def __post_init__(self) -> None:
        sound = 0 < self.smallest <= self.largest and self.stretch >= 1 and self.blur >= 1
        require(sound, "zoom needs 0 < smallest <= largest, and a stretch and blur of at least 1.")

    def __call__(self, images: Tensor, at: Pass) -> Tensor:
        size, blur, mirror = at.rng.uniform(3).to(images.dtype).unbind(1)
        zoom = self.smallest * (self.largest / self.smallest) ** size
        blur = self.blur**blur
        mirrored = (mirror < 0.5) & self.mirror
        down = self._matrix(images.shape[-2], zoom, blur, torch.zeros_like(mirrored), at.rng.at("down"))
        across = self._matrix(images.shape[-1], zoom, blur, mirrored, at.rng.at("across"))
        return resample(images, down, across)

    def _matrix(self, length: int, zoom: Tensor, blur: Tensor, mirrored: Tensor, rng: Rng) -> Tensor:
        stretch, offset, waves, phase = rng.uniform(4, 1).to(zoom.dtype).unbind(1)
        zoom = zoom[:, None] * self.stretch ** (2 * stretch - 1)
        shown = (torch.arange(length, device=zoom.device, dtype=zoom.dtype) + 0.5) / length
        source = (shown - offset * (1 - zoom)) / zoom
        if self.bend:
            source = source + self.bend * (2 * math.pi * (source * (1 + 2 * waves) + phase)).sin()
        source = torch.where(mirrored[:, None], 1 - source, source)
        return tent_matrix(source * length - 0.5, blur / zoom[:, 0].clamp_max(1))


@dataclass(frozen=True)
class Turn(View):
    """Rotates the image by a random angle.

    It is our own.
    """

    degrees: float = 20.0

    def __call__(self, images: Tensor, at: Pass) -> Tensor:
        height, width = images.shape[-2:]
        rows, columns = centres(images)
        degrees = (2 * at.rng.uniform(1, 1).to(images.dtype) - 1) * self.degrees
        rows, columns = turned(rows - height / 2, columns - width / 2, degrees)
        return warp(images, rows + height / 2, columns + width / 2)
