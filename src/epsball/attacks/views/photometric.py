"""Views that change values and leave every pixel in its place."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional as F

from epsball.attacks.objective import Pass, View
from epsball.core.batch import per_image
from epsball.runtime.messages import EpsballError, require


@dataclass(frozen=True, kw_only=True)
class ScaleInvariance(View):
    """Copies at full, half, a quarter, ... of the brightness (Lin et al., 2020)."""

    copies: int = 5

    def __call__(self, images: Tensor, at: Pass) -> Tensor:
        return images * per_image(0.5 ** at.copy.to(images.dtype))


@dataclass(frozen=True, kw_only=True)
class Admix(View):
    """Adds a little of an image of another class (Wang et al., 2021)."""

    copies: int = 3
    portion: float = 0.2
    others: tuple[Tensor, Tensor] | None = field(default=None, repr=False)
    """Images and their labels. A job takes some from all over its data, so that batches make no difference."""

    def __call__(self, images: Tensor, at: Pass) -> Tensor:
        if self.others is None:
            raise EpsballError("admix needs other images to mix in.")
        others, labels = self.others
        chosen = (at.rng.uniform(len(labels)) + (labels != at.goal.labels[:, None])).argmax(1)
        return images.add(others[chosen].to(images), alpha=self.portion)


@dataclass(frozen=True)
class PatchOut(View):
    """Shows the perturbation on a random share of the patches only (Wei et al., 2022)."""

    keep: float = 130 / 196
    patches: int = 14
    """Along each side."""

    def __post_init__(self) -> None:
        require(
            0 < self.keep <= 1 and 1 <= self.patches <= 1024, "patchout needs keep in (0, 1] and 1 to 1024 patches."
        )

    def __call__(self, images: Tensor, at: Pass) -> Tensor:
        kept = at.rng.uniform(self.patches**2).argsort() < max(round(self.keep * self.patches**2), 1)
        mask = F.interpolate(kept.view(-1, 1, self.patches, self.patches).to(images.dtype), images.shape[-2:])
        return at.clean.lerp(images, mask)


@dataclass(frozen=True)
class Fade(View):
    """Shows the perturbation at a random strength, as a less sensitive model would feel it."""

    least: float = 0.5

    def __post_init__(self) -> None:
        require(0 <= self.least <= 1, f"fade's least lies in [0, 1], not {self.least}.")

    def __call__(self, images: Tensor, at: Pass) -> Tensor:
        hidden = (1 - self.least) * at.rng.uniform(1, 1, 1).to(images.dtype)
        return images + hidden * (at.clean - images.detach())


@dataclass(frozen=True)
class Noise(View):
    """Adds uniform noise."""

    radius: float = 1.5
    """In units of eps."""

    def __call__(self, images: Tensor, at: Pass) -> Tensor:
        return images.add(at.rng.centred(*images.shape[1:]).to(images.dtype), alpha=self.radius * at.radius)


@dataclass(frozen=True)
class Colour(View):
    """Changes contrast, brightness and tint at random."""

    strength: float = 0.3

    def __call__(self, images: Tensor, at: Pass) -> Tensor:
        channels = images.shape[1]
        draws = at.rng.centred(2 * channels + 2, 1, 1).to(images.dtype) * self.strength
        contrast, brightness, gains, tints = draws.split([1, 1, channels, channels], 1)
        gain = (contrast + gains / 2).exp()
        return torch.addcmul((1 - gain + brightness + tints / 2) / 2, images, gain)
