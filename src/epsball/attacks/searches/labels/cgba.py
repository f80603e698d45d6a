"""CGBA (Reza et al., 2023), which moves along the decision boundary on semicircles."""

import math
from dataclasses import dataclass
from itertools import count

import torch
from torch import Tensor
from torch.nn import functional as F

from epsball.attacks.searches.labels.base import Asking, LabelSearch, Seeker
from epsball.core.batch import normalised, per_image
from epsball.core.threats import L2, Threat

_FIRST_PROBES = 20
"""The paper's N0. Their number grows with the root of the iteration."""
_PROBE_LENGTH = 0.3
"""As a share of the distance."""
_MEMORY = 0.2
_TOLERANCE, _ROUGH_TOLERANCE = 0.01, 0.03
_FIRST_ANGLE = 0.5
_ANGLES = 4
_COARSENESS, _MOST_CELLS = 3, 32
"""Probes are noise on a grid with this many pixels to a cell, or more where it would have too many cells to a side."""


@dataclass(frozen=True)
class Cgba(LabelSearch):
    """Estimates the boundary's normal with smooth probes, and searches a semicircle in the plane that it spans.

    Unlike in Reza et al. (2023), the probes are long and level with the boundary, the normal keeps some of its
    last estimate, and a semicircle gets only a few queries.
    """

    def fits(self, threat: Threat) -> bool:
        return isinstance(threat, L2)

    def search(self, seeker: Seeker, priors: Tensor, others: Tensor) -> Asking[None]:
        yield from seeker.start(priors if len(priors) else _smooth_noise(seeker, 4), others, _ROUGH_TOLERANCE, 0.01)
        if seeker.distance == math.inf:
            return
        yield from _follow_priors(seeker, [normalised(prior[None], 2) for prior in priors])
        normal = torch.zeros_like(seeker.clean)
        for iteration in count(1):
            yield from seeker.shrink(seeker.change, _TOLERANCE, first_cut=_TOLERANCE)
            probes = max(min(round(_FIRST_PROBES * math.sqrt(iteration)), seeker.queries_left - _ANGLES - 1), 2)
            normal = _MEMORY * normal + (yield from _estimate_normal(seeker, probes))
            yield from _along_semicircle(seeker, normal, _ANGLES)


def _follow_priors(seeker: Seeker, priors: list[Tensor]) -> Asking[None]:
    """Takes the best of them, and then turns towards each in case a blend is better."""
    for prior in priors:
        change = (1 - _ROUGH_TOLERANCE) * seeker.distance * prior
        if (yield from seeker.fools(change)):
            yield from seeker.shrink(change, _ROUGH_TOLERANCE, first_cut=0.1)
    for prior in priors:
        yield from _along_semicircle(seeker, prior, _ANGLES - 1)


def _estimate_normal(seeker: Seeker, count: int) -> Asking[Tensor]:
    here, distance = seeker.change, seeker.distance
    probes = normalised(_across(_smooth_noise(seeker, count), normalised(here, 2)), 2)
    signs = (yield from seeker.ask(here + _PROBE_LENGTH * distance * probes)).to(probes.dtype)
    return ((signs - signs.mean()) @ probes.flatten(1)).view(here.shape)


def _along_semicircle(seeker: Seeker, normal: Tensor, queries: int) -> Asking[None]:
    """Its diameter joins the clean image and the best point. Where it meets a flat boundary, that is nearest."""
    diameter, outward = seeker.distance, normalised(seeker.change, 2)
    sideways = normalised(_across(normal, outward), 2)
    low, high, angle = 0.0, None, _FIRST_ANGLE
    for _ in range(queries):
        change = diameter * math.cos(angle) * (math.cos(angle) * outward + math.sin(angle) * sideways)
        low, high = (angle, high) if (yield from seeker.fools(change)) else (low, angle)
        angle = min(1.6 * low, (low + math.pi / 2) / 2) if high is None else (low + high) / 2


def _across(changes: Tensor, unit: Tensor) -> Tensor:
    return changes - per_image(changes.flatten(1) @ unit.flatten()) * unit


def _smooth_noise(seeker: Seeker, count: int) -> Tensor:
    _, channels, *size = seeker.clean.shape
    cells = [min(math.ceil(side / _COARSENESS), _MOST_CELLS) for side in size]
    return F.interpolate(seeker.noise(count, channels, *cells), size, mode="bilinear")
