"""Per-image random draws that depend on no global generator, batch size or process count."""

import hashlib
import math
from dataclasses import dataclass

import torch
from torch import Tensor

# The constants of SplitMix64 (Steele, Lea and Flood, 2014), as signed 64-bit integers.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1))


def _scramble(words: Tensor) -> Tensor:
    for shift, multiplier in _ROUNDS:
        words ^= (words >> shift).bitwise_and_(2 ** (64 - shift) - 1)  # the mask undoes the sign extension
        if multiplier != 1:
            words *= multiplier
    return words


def _digest(*parts: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), signed=True)


@dataclass(frozen=True)
class Rng:
    """One stream per image. A draw is a pure function of the seed, the image's id and the site.

    Drawing twice at one site gives the same numbers, so name a new site with `at` for each use.
    Every method returns a tensor of shape [images, *shape].
    """

    keys: Tensor
    site: int = 0

    @classmethod
    def seeded(cls, seed: int, ids: Tensor) -> "Rng":
        return cls(_scramble(ids.long() * _INCREMENT + _digest(int(seed))))

    def of_images(self, images: Tensor) -> "Rng":
        """Streams that also depend on the pixels, since ids start from 0 again in every call."""
        values = (images.flatten(1) * 65535).round_().long()
        weights = _scramble(torch.arange(1, values.shape[1] + 1, device=images.device) * _INCREMENT)
        return Rng(_scramble(self.keys + values.mul_(weights).sum(1)), self.site)

    def at(self, *site: int | str) -> "Rng":
        return Rng(self.keys, _digest(self.site, *site))

    def of_copy(self, copies: Tensor) -> "Rng":
        """A stream of its own for each copy of an image."""
        return Rng(self.keys + copies * _ROUNDS[0][1], self.site)

    def uniform(self, *shape: int) -> Tensor:
        """Uniform in (0, 1), never at either end."""
        return (self._lanes(torch.int32, shape) & (2**23 - 1)).float().add_(0.5).mul_(2.0**-23)

    def centred(self, *shape: int) -> Tensor:
        """Uniform in (-1, 1) to 16 bits, which is cheaper, and enough for noise."""
        return self._lanes(torch.int16, shape).float().add_(0.5).mul_(2.0**-15)

    def normal(self, *shape: int) -> Tensor:
        return self.uniform(*shape).mul_(2).sub_(1).erfinv_().mul_(math.sqrt(2))

    def signs(self, *shape: int) -> Tensor:
        return self._lanes(torch.int8, shape).float().add_(0.5).sign_()

    def integers(self, below: int | Tensor, *shape: int) -> Tensor:
        return (self._lanes(torch.int64, shape) & (2**63 - 1)) % below

    def bernoulli(self, probability: Tensor, *shape: int) -> Tensor:
        """Zeros and ones as uint8, with one probability per image, resolved to 2**-15."""
        threshold = (probability * 2**15 - 1).round().to(torch.int16).view(-1, *[1] * len(shape))
        lanes = self._lanes(torch.int16, shape).bitwise_and_(2**15 - 1)
        return lanes.le_(threshold).to(torch.uint8)

    def _lanes(self, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
        """Random bits. Narrow integers share one 64-bit hash, which keeps large masks cheap."""
        images = len(self.keys)
        count = math.prod(shape)
        counters = torch.arange(math.ceil(count * dtype.itemsize / 8), device=self.keys.device) * _INCREMENT
        words = _scramble((self.keys ^ self.site)[:, None] + counters)
        lanes = words.view(dtype) if images else words.new_empty(0, count, dtype=dtype)
        return lanes[:, :count].reshape(images, *shape)
