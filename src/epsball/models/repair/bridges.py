"""Differentiable stand-ins for a step, fitted to what goes into it and what comes out."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

StandIn = Callable[[Tensor], Tensor]

_KNOTS = 48
_MOST_SAMPLES = 50_000
_BANDWIDTH = 0.3
"""Of a curve's smoothing, as a share of the mean size of its input."""
_COMPARED_AT_ONCE = 2**25
_TRIAL_VALUES = 256
_LEAST_CORRELATION = 0.1
_BEYOND_CHANCE = 0.8
"""Among a million values, one matches any other this well on 64 probes about once in a billion times."""


@dataclass(frozen=True)
class Curve:
    """A function of single values, of which only the smoothed slope is kept.

    That is about 1 for rounding, a bump for a step or a spike, and about 0 for a fine ripple.
    """

    edges: Tensor
    slopes: Tensor

    @classmethod
    def fit(cls, inputs: Tensor, outputs: Tensor) -> "Curve":
        """By local linear regression. The kernel's tails are long, so that no value is too far from a step to count."""
        chosen = torch.randperm(inputs.numel(), generator=torch.Generator().manual_seed(0))[:_MOST_SAMPLES]
        x, y = (values.flatten().double()[chosen].nan_to_num(0, 0, 0) for values in (inputs, outputs))
        knots = x.quantile(torch.linspace(0, 1, _KNOTS, dtype=x.dtype))
        bandwidth = (_BANDWIDTH * x.abs().mean()).clamp_min(1e-30)
        weights = (1 + ((x - knots[:, None]) / bandwidth).square()).pow(-2)
        weights /= weights.sum(1, keepdim=True)
        offsets = x - (weights @ x)[:, None]
        slopes = (weights * offsets) @ y / (weights * offsets.square()).sum(1).clamp_min(1e-60)
        return cls(((knots[1:] + knots[:-1]) / 2).float(), slopes.float())

    def __call__(self, values: Tensor) -> Tensor:
        edges, slopes = self.edges.to(values.device), self.slopes.to(values.device)
        return values * slopes[torch.bucketize(values.detach().float().contiguous(), edges)]


def best_layout(source: Tensor, target: Tensor) -> tuple[float, StandIn] | None:
    """How to line a source's values up with the target's, and the correlation then. Rows are probes of random noise."""
    plain = [(_correlation(layout(source), target), layout) for layout in _plain_layouts(source, target)]
    best = max(plain, key=lambda scored: scored[0], default=(0.0, torch.clone))
    if best[0] < _BEYOND_CHANCE:  # the values may have been reordered or repeated
        varying = target.flatten(1).std(0).nonzero()[:, 0]
        trial = varying[:: max(len(varying) // _TRIAL_VALUES, 1)]
        matched = float(_best_matches(source, target.flatten(1)[:, trial])[0].mean())
        if matched > _BEYOND_CHANCE:
            places = _best_matches(source, target)[1]
            return matched, lambda values: values.flatten(1)[:, places]
    return best if best[0] > _LEAST_CORRELATION else None


def linear_map(source: Tensor, target: Tensor) -> StandIn | None:
    """If the target is an affine function of the source, as a head that runs in NumPy is. It needs many probes."""
    x, y = (values.flatten(1).double() for values in (source, target))
    x, y = x - x.mean(0), y - y.mean(0)
    matrix = torch.linalg.lstsq(x, y, rcond=1e-5, driver="gelsd").solution
    if not (x @ matrix - y).norm() < 1e-3 * y.norm():
        return None
    return lambda values: values.flatten(1) @ matrix.float().to(values)


def _plain_layouts(source: Tensor, target: Tensor) -> list[StandIn]:
    """As they are, repeated along a new axis, or as pictures that have been resized or had their channels moved."""
    copies, remainder = divmod(target.numel(), source.numel())
    axes = range(1, source.ndim + 1 if copies > 1 else 2) if not remainder else ()
    layouts: list[StandIn] = [partial(_repeated, copies=copies, axis=axis) for axis in axes]
    if source.ndim == target.ndim == 4:
        for source_axis, target_axis in ((1, 1), (1, 3), (3, 1), (3, 3)):
            if source.shape[source_axis] == target.shape[target_axis] <= 4:
                size = target.movedim(target_axis, 1).shape[2:]
                layouts.append(partial(_resized, axes=(source_axis, target_axis), size=size))
    return layouts


def _repeated(values: Tensor, copies: int, axis: int) -> Tensor:
    return values.unsqueeze(axis).repeat_interleave(copies, axis)


def _resized(values: Tensor, axes: tuple[int, int], size: torch.Size) -> Tensor:
    planar = values.movedim(axes[0], 1).float()
    return F.interpolate(planar, size, mode="bilinear", antialias=True).movedim(1, axes[1])


def _correlation(first: Tensor, second: Tensor) -> float:
    """Of how they vary from probe to probe."""
    x, y = (_centred(values).flatten() for values in (first, second))
    return float(F.cosine_similarity(x, y, dim=0, eps=1e-30).abs())


def _best_matches(source: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """For each of the target's values, the highest correlation with one of the source's, and which that is."""
    x, y = (F.normalize(_centred(values), dim=0) for values in (source, target))
    found = [(x.T @ part).abs_().max(0) for part in y.split(max(_COMPARED_AT_ONCE // x.shape[1], 1), 1)]
    return torch.cat([part.values for part in found]), torch.cat([part.indices for part in found])


def _centred(values: Tensor) -> Tensor:
    flat = values.reshape(len(values), -1).float().nan_to_num(0, 0, 0)
    return flat - flat.mean(0)
