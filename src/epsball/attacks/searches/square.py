"""The Square attack (Andriushchenko et al., 2020): random search that needs only the model's scores."""

import bisect
import math
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

import torch
from torch import Tensor

from epsball.attacks.driver import Search, SearchState
from epsball.attacks.problem import Problem
from epsball.core.batch import normalised, norms, overwrite, reads_at_once
from epsball.core.rng import Rng
from epsball.models.capabilities import Access
from epsball.runtime.messages import require

_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
"""The steps after which the square's area is halved."""


@dataclass
class SquareState(SearchState):
    loss: Tensor


@dataclass(frozen=True)
class Square(Search[SquareState]):
    """Each step proposes a change to one square of each image, and keeps it if the loss rises."""

    steps: int = 5000
    area: float = 0.8
    """The share of the image that the first squares cover."""

    needs: ClassVar[Access] = "scores"
    needs_exact_scores: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.area <= 1, f"square's area lies in (0, 1], not {self.area}.")

    def steps_within(self, readings: int) -> int:
        return readings - 1

    def init(self, problem: Problem) -> SquareState:
        clean, rng = problem.clean, problem.rng.at("start")
        if problem.threat.norm == "linf":
            change = rng.signs(clean.shape[1], 1, clean.shape[3]).to(clean.dtype)  # vertical stripes
        else:
            change = normalised(_tiled_bumps(clean, rng), 2)
        images = (clean + problem.threat.eps * change).clamp_(0, 1)
        reading = problem.query(images, "first")
        return SquareState(images, reading.margin, reading.loss)

    def step(self, state: SquareState, problem: Problem, index: int) -> SquareState:
        height, width = problem.clean.shape[2:]
        side = round(math.sqrt(self.area * height * width / 2 ** bisect.bisect_left(_HALVINGS, index)))
        propose = _propose_linf if problem.threat.norm == "linf" else _propose_l2
        rows, proposals = propose(state.images, problem, side, problem.rng.at("square", index))
        if rows is None:
            reading = problem.query(proposals, index)
            kept = (reading.loss > state.loss) | (reading.margin > state.margin.clamp_min(0))
            overwrite(state.images, proposals, kept)
            state.loss, state.margin = reading.loss.where(kept, state.loss), reading.margin.where(kept, state.margin)
        elif len(rows):
            reading = problem.query(proposals, index, rows=rows)
            better = (reading.loss > state.loss[rows]) | (reading.margin > state.margin[rows].clamp_min(0))
            if len(kept := better.nonzero()[:, 0]):
                rows = rows[kept]
                state.images[rows], state.loss[rows] = proposals[kept], reading.loss[kept]
                state.margin[rows] = reading.margin[kept]
        return state


def _window(images: Tensor, side: int, draws: Tensor) -> Tensor:
    """[N, C, side * side] indices into flattened channels, for a square placed by two uniform draws per image."""
    count, channels, height, width = images.shape
    corner = (draws[:, 0] * (height - side + 1)).long() * width + (draws[:, 1] * (width - side + 1)).long()
    return (corner[:, None, None] + _offsets(side, width, images.device)).expand(count, channels, -1)


@cache
def _offsets(side: int, width: int, device: torch.device) -> Tensor:
    along = torch.arange(side, device=device)
    return (along[:, None] * width + along).flatten()


def _propose_linf(images: Tensor, problem: Problem, side: int, rng: Rng) -> tuple[Tensor | None, Tensor]:
    """Sends each channel of a square to one edge of the ball. A CPU gets only the rows that this changes."""
    draws = rng.uniform(2 + images.shape[1])
    window = _window(images, min(max(side, 1), *images.shape[2:]), draws)
    signs = (draws[:, 2:, None] - 0.5).sign_()
    values = problem.clean.flatten(2).gather(2, window).add_(signs, alpha=problem.threat.eps).clamp_(0, 1)
    if not reads_at_once(images):
        return None, images.flatten(2).scatter(2, window, values).view_as(images)
    rows = (values - images.flatten(2).gather(2, window)).abs_().amax((1, 2)).gt_(1e-7).nonzero()[:, 0]
    proposals = images.index_select(0, rows)
    proposals.flatten(2).scatter_(2, window.index_select(0, rows), values.index_select(0, rows))
    return rows, proposals


def _propose_l2(images: Tensor, problem: Problem, side: int, rng: Rng) -> tuple[Tensor | None, Tensor]:
    """Moves one square's share of the budget, and any that is unused, into a bump in another square."""
    channels, eps = images.shape[1], problem.threat.eps
    side, draws = min(max(side, 3) | 1, *images.shape[2:]), rng.uniform(5 + channels)
    filled, emptied = _window(images, side, draws[:, 0:2]), _window(images, side, draws[:, 2:4])
    change = (images - problem.clean).flatten(2)
    old, before = change.gather(2, filled), change.square().sum(2, keepdim=True)
    change.scatter_(2, emptied, 0).scatter_(2, filled, 0)
    freed = before - change.square().sum(2, keepdim=True)
    unused = (eps**2 - before.sum(1, keepdim=True)).clamp_min(0) / channels
    bump = _turned(side, draws[:, 4], images).flatten(1)[:, None] * (draws[:, 5:, None] - 0.5).sign()
    new = _unit(bump + _unit(old)) * (freed.clamp_min(0) + unused).sqrt()
    change = normalised(change.scatter_(2, filled, new).view_as(images), 2)
    return None, change.mul_(eps).add_(problem.clean).clamp_(0, 1)


def _unit(windows: Tensor) -> Tensor:
    return windows / norms(windows.flatten(0, 1), 2).view(len(windows), -1, 1).clamp_min(1e-12)


def _tiled_bumps(clean: Tensor, rng: Rng) -> Tensor:
    channels, height, width = clean.shape[1:]
    side = max(min(height, width) // 5, 1)
    rows, columns = height // side, width // side
    tiles = _turned(side, rng.at("turn").uniform(1, rows, columns), clean) * rng.signs(channels, rows, columns, 1, 1)
    mosaic = tiles.transpose(3, 4).reshape(len(clean), channels, rows * side, columns * side)
    spare_rows, spare_columns = height - rows * side, width - columns * side
    margins = (spare_columns // 2, (spare_columns + 1) // 2, spare_rows // 2, (spare_rows + 1) // 2)
    return torch.nn.functional.pad(mosaic, margins)


def _turned(side: int, draws: Tensor, like: Tensor) -> Tensor:
    """One bump for each uniform draw, half of them transposed."""
    bump = _bump(side, like.device).to(like)
    return torch.stack([bump, bump.T])[(draws < 0.5).long()]


@cache
def _bump(side: int, device: torch.device) -> Tensor:
    """The paper's eta: a peak above a pit, each falling away in rectangular rings."""

    def peak(rows: int) -> Tensor:
        ring = torch.maximum((torch.arange(rows)[:, None] - rows // 2).abs(), (torch.arange(side) - side // 2).abs())
        heights = torch.arange(side // 2 + 1, 0, -1).pow(-2.0).cumsum(0).flip(0)[ring]
        return heights / heights.square().sum().sqrt()

    both = torch.cat([peak(side // 2), -peak(side - side // 2)])
    return (both / both.square().sum().sqrt()).to(device)
