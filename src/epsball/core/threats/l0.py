"""The L0 ball, of values or of whole pixels, and how Sparse-RS (Croce et al., 2022) samples in it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from epsball.core.rng import Rng
from epsball.core.threats.norm import Norm
from epsball.core.threats.threat import Proposal, to_levels
from epsball.runtime.messages import require


@dataclass(frozen=True)
class L0(Norm):
    """At most eps values change, by any amount. Each channel of a pixel is one value."""

    takes_small_steps = False
    is_count = True

    def __post_init__(self) -> None:
        what = f"the number of {self.norm.replace('l0', 'values')} that may change"
        require(self.eps == int(self.eps), f"Under {self.norm}, eps is {what}, not {self.eps:g}.")

    def grouped(self, images: Tensor) -> Tensor:
        """[N, values that count as one, places]."""
        return images.flatten(1)[:, None]

    def distance(self, images: Tensor, clean: Tensor) -> Tensor:
        return self.grouped(images - clean).abs().amax(1).sign_().sum(1)

    def shorten(self, change: Tensor) -> Tensor:
        return self.only_best(change, change.square(), change.new_full((len(change),), self.eps))

    def project_to(self, images: Tensor, clean: Tensor, radii: Tensor) -> Tensor:
        change = images.clamp(0, 1) - clean
        return self.only_best(change, change.square(), radii).add_(clean).clamp_(0, 1)

    def only_best(self, change: Tensor, worth: Tensor, counts: Tensor) -> Tensor:
        """The change at each image's `counts` places whose values are worth most, and zero elsewhere."""
        totals = self.grouped(worth).sum(1)
        most = min(int(counts.max()) if len(counts) else 0, totals.shape[1])
        is_kept = torch.arange(1, most + 1, device=change.device) <= counts[:, None]
        mask = torch.zeros_like(totals).scatter_(1, totals.topk(most).indices, is_kept.to(totals.dtype))
        return (self.grouped(change) * mask[:, None]).view(change.shape)

    def _shortest_step(self, gradient: Tensor, room: Tensor, gain: Tensor) -> Tensor:
        worth = gradient.abs() * room
        gained = self.grouped(worth).sum(1).sort(1, descending=True).values.cumsum(1)
        counts = (gained < gain[:, None]).sum(1) + (gain > 0)
        return self.only_best(room * gradient.sign(), worth, counts)

    def per_value(self, images: Tensor) -> float:
        return 1.0

    def square_start(self, clean: Tensor, rng: Rng) -> Tensor:
        """Random places, at random extremes."""
        return self._swapped(clean, clean, int(self.eps), rng) - clean

    def square_proposal(self, images: Tensor, clean: Tensor, side: int, rng: Rng, may_skip: bool) -> Proposal:
        """Swaps a share of the changed places for random ones. It shrinks as the square's side does."""
        share = side / max(images.shape[2:]) / 2
        return None, self._swapped(images, clean, max(round(share**2 * self.eps), 1), rng)

    def _swapped(self, images: Tensor, clean: Tensor, count: int, rng: Rng) -> Tensor:
        """Sends `count` random places to random extremes, and restores enough others at random to stay within eps."""
        change, base = self.grouped(images - clean), self.grouped(clean)
        _, size, places = change.shape
        count = min(count, places)
        is_changed = change.abs().amax(1, keepdim=True).sign_()
        worth = is_changed * rng.at("keep").centred(1, places).to(clean.dtype).add_(2)
        chosen = rng.at("places").integers(places, 1, count)
        extremes = rng.at("extremes").signs(size, count).to(clean.dtype).relu_()
        everywhere = chosen.expand(-1, size, -1)
        change = change.scatter(2, everywhere, extremes - base.gather(2, everywhere)).view(clean.shape)
        worth = worth.scatter_(2, chosen, 4).expand(-1, size, -1).reshape(clean.shape)
        return self.only_best(change, worth, clean.new_full((len(clean),), self.eps)).add_(clean).clamp_(0, 1)

    def to_8_bits(self, images: Tensor, clean: Tensor) -> Tensor:
        return to_levels(self.project(images, clean))


@dataclass(frozen=True)
class Pixels(L0):
    """At most eps pixels change, in any of their channels and by any amount (Su et al., 2019)."""

    def grouped(self, images: Tensor) -> Tensor:
        return images.flatten(2)
