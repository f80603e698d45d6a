"""What a transformers image processor does to a picture, found by measuring it: each kind has its own options."""

from collections.abc import Callable
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from epsball.core.preprocessing import Preprocessing
from epsball.models.model import Model
from epsball.runtime.messages import require

_SIDE = 250
"""Of the square probe. Each of its columns has its own level."""
_SHAPES = ((283, 421), (377, 260), (301, 339))
_TOLERANCE = 0.1
"""The mean error to accept, as a share of a probe's spread. It allows for a shift of half a pixel."""
_UNKNOWN = "has an image processor that does more than resize, crop, pad and normalise."

_Array = NDArray[Any]


def with_processor(plain: Model, processor: Any) -> Model:
    """The model with the steps that give the processor's own output. `plain` has what its config says."""
    channels = plain.preprocessing.channels or 3
    require(channels in (1, 3), f"takes {channels} channels, and pictures have 1 or 3.")

    def process(levels: _Array) -> _Array:
        picture = _picture(np.broadcast_to(levels, (*levels.shape[:2], channels)))
        output = processor(picture, return_tensors="pt").get("pixel_values")
        require(output is not None and output.ndim == 4 and output.shape[:2] == (1, channels), _UNKNOWN)
        return np.asarray(output[0].permute(1, 2, 0), np.float32)

    def flat(colour: Any) -> _Array:
        return process(np.full((_SIDE, _SIDE, channels), colour))

    black, white, red = map(flat, (0, 255, [255, 0, 0][:channels]))
    centre = black.shape[0] // 2, black.shape[1] // 2
    offset = black[centre]
    gain = white[centre] - offset
    require(bool((gain > 0).all()), _UNKNOWN)
    bgr = bool(red[centre][0] - offset[0] < gain[0] / 2)

    def seen(levels: _Array) -> _Array:
        """The processor's output, back in the picture's own levels and channel order."""
        output: _Array = (process(levels) - offset) / gain * 255
        return output[..., ::-1] if bgr else output

    probes = [(probe, seen(probe)) for probe in _textures(channels)]
    if all(probe.shape == output.shape for probe, output in probes):  # it resizes nothing
        require(_error(Preprocessing(), probes) < _TOLERANCE, _UNKNOWN)
        preprocessing = plain.preprocessing
    else:
        in_picture = (white - black)[..., 0] > gain[0] / 2  # not in a margin
        interpolation = Image.Resampling(processor.resample).name.lower()
        preprocessing = _geometry(seen, probes, in_picture, interpolation)
    mean, std = _statistics(processor, -offset / gain, 1 / gain)
    return Model(plain.network, plain.name, preprocessing, mean, std, plain.class_names, bgr=bgr)


def _geometry(
    seen: Callable[[_Array], _Array], probes: list[tuple[_Array, _Array]], in_picture: _Array, interpolation: str
) -> Preprocessing:
    """How the processor resizes, crops and pads."""
    size = in_picture.shape[0], in_picture.shape[1]
    if any(output.shape[:2] != size for _, output in probes):
        # It keeps each picture's aspect ratio, but a batch has one shape. So pictures are cropped to a square.
        squares = [probe[:_SIDE, :_SIDE] for probe, _ in probes]
        probes = [(square, seen(square)) for square in squares]
    dither = 4 * np.random.default_rng(0).random((_SIDE, _SIDE, 1))
    ramp = np.floor(np.arange(_SIDE)[:, None] + dither)
    height = _resized_width(seen(ramp.transpose(1, 0, 2))[..., 0].T, in_picture.T)
    width = _resized_width(seen(ramp)[..., 0], in_picture)
    plain = Preprocessing(size, probes[0][0].shape[2], interpolation=interpolation, floors_offset=True)
    preprocessing = _closest(plain, height, width, probes)
    require(_error(preprocessing, probes) < _TOLERANCE, _UNKNOWN)
    return preprocessing


def _picture(levels: _Array) -> Image.Image:
    pixels = levels.astype(np.uint8)
    return Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])


def _textures(channels: int) -> list[_Array]:
    """Smooth, so that a wrong crop shows and a difference between two libraries' filters does not."""
    random = np.random.default_rng(0)
    coarse = [_picture(random.integers(256, size=(20, 20, channels))) for _ in _SHAPES]
    resized = (picture.resize(shape[::-1]) for picture, shape in zip(coarse, _SHAPES, strict=True))
    return [np.atleast_3d(np.asarray(picture)) for picture in resized]


def _resized_width(ramp: _Array, inside: _Array) -> int:
    """From how fast the levels rise across the output: by one for each of the probe's columns."""
    columns = np.flatnonzero(inside.any(0))
    edge = len(columns) // 20 + 1  # filters behave otherwise there
    columns = columns[edge:-edge]
    slope = np.polyfit(columns, ramp[inside.any(1)][:, columns].mean(0), 1)[0]
    require(slope > 1e-3, _UNKNOWN)
    return round(float(_SIDE / slope))


def _closest(plain: Preprocessing, height: int, width: int, probes: list[tuple[_Array, _Array]]) -> Preprocessing:
    """The first of the steps that fit the probes best, if the square one was resized to this height and width."""

    def cropped(less: int = 0, **options: Any) -> Preprocessing:
        assert plain.size is not None
        down, across = plain.size[0] / (height - less), plain.size[1] / (width - less)
        return replace(plain, crop_fraction=down if down == across else (down, across), **options)

    squashed = replace(plain, crop_fraction=1, squash=True)
    shapes = [cropped(), squashed, cropped(squash=True), plain, replace(plain, border=True)]
    if (height, width) != plain.size:  # a crop at the probe's own pixels makes the measured size a little too large
        shapes += [cropped(less, crops_first=True) for less in range(3)]
    shape = min(shapes, key=lambda one: _error(one, probes[:2]))
    choices = product((True, False), (False, True))
    roundings = [replace(shape, floors_offset=floors, rounds_sides=rounds) for floors, rounds in choices]
    return min(roundings, key=lambda one: _error(one, probes))


def _error(preprocessing: Preprocessing, probes: list[tuple[_Array, _Array]]) -> float:
    errors = []
    for probe, expected in probes:
        ours = np.atleast_3d(np.asarray(preprocessing.apply(_picture(probe))))
        step = len(ours) // 100 + 1
        errors.append(np.abs(ours[::step] - expected[::step]).mean() / probe[::3].std())
    return float(np.mean(errors))


def _statistics(processor: Any, mean: _Array, std: _Array) -> tuple[Tensor, Tensor]:
    """The processor's declared mean and std if they are what was measured, since those carry no rounding error."""
    measured = torch.tensor(mean), torch.tensor(std)
    # The processor sees values up to 255, and Model sees values up to 1.
    scale = 255 * (processor.rescale_factor if processor.do_rescale else 1)
    normalises = getattr(processor, "do_normalize", False)
    declared = (
        torch.tensor(processor.image_mean if normalises else 0.0) / scale,
        torch.tensor(processor.image_std if normalises else 1.0) / scale,
    )
    same = all(torch.allclose(one, other, rtol=1e-4, atol=1e-6) for one, other in zip(declared, measured, strict=True))
    return declared if same else measured
