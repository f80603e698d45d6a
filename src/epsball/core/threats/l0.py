"""The L0 ball."""

from dataclasses import dataclass

from torch import Tensor

from epsball.core.threats.threat import Threat, to_levels
from epsball.runtime.messages import require


@dataclass(frozen=True)
class L0(Threat):
    """At most eps values change, by any amount. Each channel of a pixel is one value."""

    takes_small_steps = False

    def __post_init__(self) -> None:
        require(self.eps == int(self.eps), f"Under l0, eps is the number of values that may change, not {self.eps:g}.")

    def distance(self, images: Tensor, clean: Tensor) -> Tensor:
        return (images != clean).flatten(1).sum(1).to(images.dtype)

    def shorten(self, change: Tensor) -> Tensor:
        flat = change.flatten(1)
        largest = flat.abs().topk(min(int(self.eps), flat.shape[1])).indices
        return flat.new_zeros(flat.shape).scatter(1, largest, flat.gather(1, largest)).view_as(change)

    def per_value(self, images: Tensor) -> float:
        return 1.0

    def to_8_bits(self, images: Tensor, clean: Tensor) -> Tensor:
        return to_levels(self.project(images, clean))
