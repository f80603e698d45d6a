"""A shipped file as a network that takes any batch of [N, C, H, W] floats."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from epsball.core.preprocessing import Preprocessing
from epsball.core.threats import LEVELS
from epsball.runtime.messages import require

Run = Callable[[Tensor], Tensor]

_CHANNELS = (1, 3, 4)


@dataclass(frozen=True)
class InputFormat:
    """How a file takes its images. None stands for any size."""

    batch: int | None = None
    is_channels_last: bool = False
    dtype: torch.dtype = torch.float32
    channels: int | None = None
    size: tuple[int, int] | None = None

    @classmethod
    def of(cls, name: str, shape: Iterable[int | None], dtype: torch.dtype | None) -> "InputFormat":
        sides = list(shape)
        text = f"[{', '.join('any' if side is None else str(side) for side in sides)}]"
        require(len(sides) == 4, f"Its input {name!r} has the shape {text}, and a batch of images has four axes.")
        is_usable = dtype is not None and (dtype.is_floating_point or dtype == torch.uint8)
        require(is_usable, f"Its input {name!r} takes neither floats nor uint8.")
        assert dtype is not None
        is_last = sides[1] not in _CHANNELS and sides[3] in _CHANNELS
        channels, height, width = (sides[3], *sides[1:3]) if is_last else sides[1:]
        return cls(sides[0], is_last, dtype, channels, (height, width) if height and width else None)

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(self.size, self.channels)

    def arranged(self, images: Tensor) -> Tensor:
        """In its layout and on its scale, but still as floats."""
        images = images * LEVELS if self.dtype == torch.uint8 else images
        return images.permute(0, 2, 3, 1) if self.is_channels_last else images

    def exact(self, images: Tensor) -> Tensor:
        images = self.arranged(images)
        return (images.round() if self.dtype == torch.uint8 else images).to("cpu", self.dtype).contiguous()


class Shipped(nn.Module):
    """It runs on the CPU. A subclass says how, and what a twin is to be made from."""

    def __init__(self, files: Iterable[Path], input_format: InputFormat) -> None:
        super().__init__()
        self.input_format = input_format
        self.description: dict[str, Any] | None = None
        """Of a file that `export` wrote, which normalises for itself."""
        hashed = hashlib.sha256()
        for path in files:
            with path.open("rb") as file:
                hashed.update(hashlib.file_digest(file, "sha256").digest())
        self.version = hashed.hexdigest()[:16]
        self.register_buffer("contents", torch.tensor(list(hashed.digest()), dtype=torch.uint8))  # for `hash_weights`

    def run(self, inputs: Tensor) -> Tensor:
        """The file's scores for one batch in its own format."""
        raise NotImplementedError

    def in_torch(self) -> Run:
        """The same computation in torch's kernels."""
        return self.run

    def forward(self, images: Tensor) -> Tensor:
        with torch._C.DisableTorchFunction():  # no faster kernel may take part in a verdict
            scores = in_fixed_batches(self.run, self.input_format.exact(images), self.input_format.batch)
        return scores.to(images.device)


def in_fixed_batches(run: Run, inputs: Tensor, batch: int | None) -> Tensor:
    """The last batch is filled up with copies of its last image."""
    if batch is None:
        return run(inputs)
    rows = torch.arange(len(inputs) + -len(inputs) % batch, device=inputs.device).clamp_max(len(inputs) - 1)
    return torch.cat([run(part).reshape(batch, -1) for part in inputs[rows].split(batch)])[: len(inputs)]


def scores_among(outputs: Iterable[Any], are_scores: Callable[[Any], bool]) -> Any:
    """Of a file's outputs, the first that can be class scores, or else the first."""
    listed = list(outputs)
    return next(filter(are_scores, listed), listed[0])
