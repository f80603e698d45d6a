"""Views that rearrange the image. Each works out where every pixel comes from, and then resamples once."""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from epsball.attacks.objective import Pass, View
from epsball.attacks.views.resampling import centres, low_pass_matrix, resample, turned, warp
from epsball.core.grammar import within
from epsball.core.rng import Rng
from epsball.runtime.messages import require


@dataclass(frozen=True, kw_only=True)
class BlockShuffle(View):
    """BSR: cuts the image into strips and blocks, then shuffles and rotates them (Wang et al., 2024).

    Each image has its own draw, where the authors make one for a batch.
    """

    copies: int = 20
    blocks: int = within("[1, 32]", 3)
    """Along each side."""
    degrees: float = 24.0

    def __call__(self, images: Tensor, at: Pass) -> Tensor:
        rows, columns = (pixels.flatten() for pixels in centres(images))
        by_rows = self._strips(rows, columns, at.rng)
        by_columns = [places.mT for places in reversed(self._strips(columns, rows, at.rng))]
        weight = (at.rng.at("axis").uniform(1, 1) < 0.5).to(images.dtype)
        return warp(images, *(one.lerp(other, weight) for one, other in zip(by_rows, by_columns, strict=True)))

    def _strips(self, rows: Tensor, columns: Tensor, rng: Rng) -> tuple[Tensor, Tensor]:
        """Sources for shuffled strips of rows, each rotated in its own frame and then shuffled along its length."""
        strip, row, top, height = _shuffled(rows, rng.at("strips"), self.blocks, 1)
        row, top, height = row.mT, top.mT, height.mT
        column = _shuffled(columns, rng.at("blocks"), self.blocks, self.blocks)[1]
        column = column[torch.arange(len(strip), device=strip.device)[:, None], strip[:, 0]]
        degrees = rng.at("turn").centred(self.blocks).to(rows.dtype).gather(1, strip[:, 0])[..., None] * self.degrees
        row, column = turned(row - top - height / 2, column - len(columns) / 2, degrees)
        return row + (top + height / 2), (column + len(columns) / 2).masked_fill_(row.abs() > height / 2, -9)


def _shuffled(pixels: Tensor, rng: Rng, pieces: int, times: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Cuts a line into pieces and reorders them. Gives each pixel's piece and source, and its start and length."""
    shares = 1 + rng.at("lengths").uniform(times, pieces).to(pixels.dtype)
    ends = (shares.cumsum(2) / shares.sum(2, keepdim=True) * len(pixels)).round()
    lengths = ends.diff(dim=2, prepend=torch.zeros_like(ends[..., :1]))
    order = rng.at("order").uniform(times, pieces).argsort()
    starts, lengths = (ends - lengths).gather(2, order), lengths.gather(2, order)
    piece = (pixels[:, None] > lengths.cumsum(2)[:, :, None]).sum(3)
    shifts = starts - (lengths.cumsum(2) - lengths)
    return piece, pixels + shifts.gather(2, piece), starts.gather(2, piece), lengths.gather(2, piece)


@dataclass(frozen=True, kw_only=True)
class StructureInvariance(View):
    """SIA: gives each block of a random grid one of ten changes (Wang et al., 2023).

    Our low-pass filter keeps 60% of the frequencies of the whole image, not of the block.
    """

    copies: int = 20
    blocks: int = within("[1, 32]", 3)
    """Along each side."""

    def __call__(self, images: Tensor, at: Pass) -> Tensor:
        rng = at.rng
        height, width = images.shape[-2:]
        down, row, top, tall = (part[:, :, None] for part in self._cut(height, rng.at("rows"), images.dtype))
        across, column, left, wide = (part[:, None] for part in self._cut(width, rng.at("columns"), images.dtype))
        block = (down * self.blocks + across).flatten(1)

        def spread(per_block: Tensor) -> Tensor:
            return per_block.to(images.dtype).gather(1, block).view(-1, height, width)

        kinds = rng.at("kind").integers(10, self.blocks**2)
        kind = [(kinds == number).long() for number in range(10)]
        roll_down, roll_across, flip_down, flip_across, turn, shrink, dim, noise, smooth, drop = kind
        amount = rng.at("amount").uniform(self.blocks**2)

        def moved(place: Tensor, length: Tensor, roll: Tensor, flip: Tensor) -> Tensor:
            place = (place + (spread(roll * amount) * length).floor()) % length
            return (place - length / 2) * spread((1 - 2 * (flip + turn)) * (1 + shrink * amount)) + length / 2

        row, column = moved(row, tall, roll_down, flip_down), moved(column, wide, roll_across, flip_across)
        inside = (row > 0) & (row < tall) & (column > 0) & (column < wide)
        smoothed = resample(images, *(low_pass_matrix(side, 0.6, images) for side in (height, width)))
        seen = warp(images.lerp(smoothed, spread(smooth)[:, None]), row + top, column + left)
        draws = rng.at("values").centred(*images.shape[1:]).to(images.dtype)
        gain = (spread(1 - dim * amount) * inside)[:, None] * (draws >= spread(drop * 0.2 - 1)[:, None])
        return torch.addcmul(draws * spread(noise * at.radius)[:, None], seen, gain)

    def _cut(self, length: int, rng: Rng, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For each pixel: its block, its place in the block, and the block's start and length."""
        cuts = (1 + rng.integers(max(length - 1, 1), self.blocks - 1)).sort().values.to(dtype)
        edges = torch.cat([cuts.new_zeros(len(cuts), 1), cuts, cuts.new_full((len(cuts), 1), length)], 1)
        pixels = torch.arange(length, device=cuts.device, dtype=dtype) + 0.5
        block = (pixels[:, None] > cuts[:, None]).sum(2)
        start = edges.gather(1, block)
        return block, pixels - start, start, edges.gather(1, block + 1) - start


class _Operator(NamedTuple):
    """Its defaults change nothing."""

    degrees: float = 0
    most_shrinking: float = 1
    divisor: float = 1
    """Of the brightness."""
    mirror_down: float = 1
    mirror_across: float = 1
    roll_down: float = 0
    roll_across: float = 0


_OPERATORS = (
    _Operator(),
    _Operator(mirror_down=-1),
    _Operator(mirror_across=-1),
    _Operator(roll_down=1),
    _Operator(roll_across=1),
    *(_Operator(degrees=degrees) for degrees in (5, -5, 15, -15, 45, -45, 90, -90, 180)),
    *(_Operator(divisor=divisor) for divisor in range(2, 9)),
    *(_Operator(most_shrinking=tenths / 10) for tenths in range(11, 30, 2)),
)


@cache
def _operators(device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.tensor(_OPERATORS, device=device, dtype=dtype)


@dataclass(frozen=True, kw_only=True)
class RandomOperators(View):
    """OPS: noise, then a random chain of mirrors, rolls, turns, dimming and shrinking (Guo et al., 2025).

    We resample once for the whole chain, draw fresh noise for each pass, and take 20 copies in place of hundreds.
    """

    copies: int = 20
    fewest: int = 2
    most: int = 4
    """Operators in a chain."""
    radius: float = 3.0
    """The largest noise, in units of eps."""

    def __post_init__(self) -> None:
        require(0 <= self.fewest <= self.most <= 32, "ops needs 0 <= fewest <= most <= 32.")

    def __call__(self, images: Tensor, at: Pass) -> Tensor:
        # Perturbation sampling: uniform noise of one of six radii.
        radius = (1 + at.rng.at("radius").integers(6, 1, 1, 1)) * (self.radius * at.radius / 6)
        noise = at.rng.at("noise").centred(*images.shape[1:]).to(images.dtype)
        noisy = torch.addcmul(images, noise, radius.to(images))

        # Operator sampling: each pixel is followed back through the chain, measured from the image's centre.
        height, width = images.shape[-2:]
        rows, columns = centres(images)
        rows, columns = rows - height / 2, columns - width / 2
        gain = images.new_ones(1, 1, 1)
        for operator, (size, down, across) in self._chain(images, at.rng):
            rows, columns = turned(rows, columns, operator.degrees)
            zoom = (1 + size * (operator.most_shrinking - 1)) / operator.most_shrinking
            rows, has_row = _source(rows, height, zoom, down, operator.mirror_down, operator.roll_down)
            columns, has_column = _source(columns, width, zoom, across, operator.mirror_across, operator.roll_across)
            gain = gain / operator.divisor * has_row * has_column
        return warp(noisy, rows + height / 2, columns + width / 2) * gain[:, None]

    def _chain(self, images: Tensor, rng: Rng) -> list[tuple[Any, Tensor]]:
        """For each link, an operator and three uniform draws, all as [N, 1, 1]. Short chains end in the identity."""
        length = self.fewest + rng.at("links").integers(self.most - self.fewest + 1, 1)
        is_used = torch.arange(self.most, device=length.device) < length
        chosen = rng.at("chain").integers(len(_OPERATORS), self.most) * is_used
        operators = _operators(images.device, images.dtype)[chosen].permute(1, 2, 0)[..., None, None]
        draws = rng.at("draws").uniform(self.most, 3).to(images.dtype).permute(1, 2, 0)[..., None, None]
        return list(zip(map(_Operator._make, operators), draws, strict=True))


def _source(
    places: Tensor, side: int, zoom: Tensor, offset: Tensor, mirror: Tensor, roll: Tensor
) -> tuple[Tensor, Tensor]:
    """Where places on one axis lay before a roll, a mirror and a zoom, and whether that is inside the image."""
    places = (places - (offset - 0.5) * (1 - zoom) * side) * (mirror / zoom)
    rolled = (places + (side / 2 + (roll * offset * side).floor())) % side - side / 2
    return rolled, places.abs() <= side / 2
