"""Views that change values and leave every pixel in its place."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from epsball.attacks.objective import JobData, Pass, View
from epsball.core.batch import per_image
from epsball.core.grammar import within
from epsball.runtime.messages import EpsballError


@dataclass(frozen=True, kw_only=True)
class ScaleInvariance(View):
    """Copies at full, half, a quarter, ... of the brightness (Lin et al., 2020)."""

    copies: int = 5

    def __call__(self, images: Tensor, at: Pass) -> Tensor:
        return images * per_image(0.5 ** at.copy.to(images.dtype))


@dataclass(frozen=True, kw_only=True)
class Admix(View):
    """Adds a little of an image of another class (Wang et al., 2021).

    The other images come from all over a job's data, not from the batch, so that batches make no difference.
    """

    copies: int = 3
    portion: float = 0.2
    others: tuple[Tensor, Tensor] | None = field(default=None, repr=False)
    """Images and their labels."""

    def fitted(self, data: JobData) -> "Admix":
        return replace(self, others=self.others or data.examples())

    def __call__(self, images: Tensor, at: Pass) -> Tensor:
        if self.others is None:
            raise EpsballError("admix needs other images to mix in.")
        others, labels = self.others
        chosen = (at.rng.uniform(len(labels)) + (labels != at.goal.labels[:, None])).argmax(1)
        return images.add(others[chosen].to(images), alpha=self.portion)


@dataclass(frozen=True)
class PatchOut(View):
    """Shows the perturbation on a random share of the patches only (Wei et al., 2022)."""

    keep: float = within("(0, 1]", 130 / 196)
    patches: int = within("[1, 1024]", 14)
    """Along each side."""

    def __call__(self, images: Tensor, at: Pass) -> Tensor:
        kept = at.rng.uniform(self.patches**2).argsort() < max(round(self.keep * self.patches**2), 1)
        mask = F.interpolate(kept.view(-1, 1, self.patches, self.patches).to(images.dtype), images.shape[-2:])
        return at.clean.lerp(images, mask)


@dataclass(frozen=True)
class Fade(View):
    """Shows the perturbation at a random strength, as a less sensitive model would feel it.

    It is our own. The gradient is not scaled with the perturbation.
    """

    least: float = within("[0, 1]", 0.5)

    def __call__(self, images: Tensor, at: Pass) -> Tensor:
        hidden = (1 - self.least) * at.rng.uniform(1, 1, 1).to(images.dtype)
        return images + hidden * (at.clean - images.detach())


@dataclass(frozen=True)
class Noise(View):
    """Adds uniform noise.

    It is our own, and part of `auto`.
    """

    radius: float = 1.5
    """In units of eps."""

    def __call__(self, images: Tensor, at: Pass) -> Tensor:
        return images.add(at.rng.centred(*images.shape[1:]).to(images.dtype), alpha=self.radius * at.radius)


@dataclass(frozen=True)
class Colour(View):
    """Changes contrast, brightness and tint at random.

    It is our own.
    """

    strength: float = 0.3

    def __call__(self, images: Tensor, at: Pass) -> Tensor:
        channels = images.shape[1]
        draws = at.rng.centred(2 * channels + 2, 1, 1).to(images.dtype) * self.strength
        contrast, brightness, gains, tints = draws.split([1, 1, channels, channels], 1)
        gain = (contrast + gains / 2).exp()
        return torch.addcmul((1 - gain + brightness + tints / 2) / 2, images, gain)
