"""Where pixels come from. Each source reads only the rows that it is asked for."""

import tempfile
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from epsball.core.batch import chunks
from epsball.core.hashing import digest
from epsball.core.preprocessing import Preprocessing
from epsball.data.decoding import decode, preprocessed
from epsball.runtime.messages import EpsballError, on_command_line, option, require
from epsball.runtime.progress import bar

_ROUNDING_SLACK = 1e-5
_SMALL_FILE_BYTES = 20_000
_CHECKED_AT_ONCE = 32


class Source(Protocol):
    def read(self, rows: Sequence[int], preprocessing: Preprocessing) -> Tensor:
        """[len(rows), C, H, W], as uint8 or as floats in [0, 1]."""

    def stamp(self) -> str:
        """Changes when the pixels may have, and is quicker than decoding them."""


@dataclass(eq=False)
class Tensors:
    """Images that are already in memory. They keep their size; the model resizes them."""

    images: Tensor

    def read(self, rows: Sequence[int], preprocessing: Preprocessing) -> Tensor:
        images = self.images[torch.as_tensor(rows, dtype=torch.long)]
        return images.clamp_(0, 1) if images.is_floating_point() else images

    def stamp(self) -> str:
        return digest(self.images)


@dataclass(eq=False)
class Pictures:
    """uint8 [N, C, H, W] images from a file, which are preprocessed as separate files would be."""

    images: Tensor

    def read(self, rows: Sequence[int], preprocessing: Preprocessing) -> Tensor:
        return torch.stack([preprocessed(self.images[row], preprocessing) for row in rows]).contiguous()

    def stamp(self) -> str:
        return digest(self.images)


@dataclass(eq=False)
class Files:
    paths: Sequence[Path]

    def read(self, rows: Sequence[int], preprocessing: Preprocessing) -> Tensor:
        return decode_all([self.paths[row] for row in rows], [str(self.paths[row]) for row in rows], preprocessing)

    def stamp(self) -> str:
        return stamp_of(self.paths)


class Spool:
    """Images that were read once into a temporary file, so that random transforms cannot change them between passes."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = paths
        """The folders that the images came from, which no job may overwrite."""
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._starts: dict[int, int] = {}
        self._shapes: set[torch.Size | None] = set()
        """None stands for PIL images."""
        self._has_floats = False
        self._stamp = ""

    def add(self, row: int, pixels: Tensor, was_picture: bool) -> None:
        self._starts[row] = self._file.seek(0, 2)
        self._has_floats |= pixels.is_floating_point()
        self._shapes.add(None if was_picture else pixels.shape)
        self._stamp = digest(self._stamp, pixels)
        np.save(self._file, pixels.numpy())

    def read(self, rows: Sequence[int], preprocessing: Preprocessing) -> Tensor:
        """Tensors of one shape keep it, as they would in one big tensor. Others are preprocessed like files."""
        like_files = None in self._shapes or len(self._shapes) > 1
        images = []
        for row in rows:
            require(row in self._starts, f"Image {row} of the data set is not in use, and was not read.")
            self._file.seek(self._starts[row])
            image = torch.from_numpy(np.load(self._file))
            images.append(preprocessed(image, preprocessing) if like_files else image)
        if self._has_floats:  # whichever rows these are, every read must give one type
            images = [image / 255 if image.dtype == torch.uint8 else image for image in images]
        return _stacked(images, [f"image {row}" for row in rows])

    def stamp(self) -> str:
        return self._stamp


@dataclass(eq=False)
class Remembering:
    """Keeps decoded images, up to a fixed amount of memory, for jobs that come back to them."""

    source: Source
    _kept: dict[int, Tensor] = field(default_factory=dict, repr=False)

    _MOST_BYTES = 2**29

    def read(self, rows: Sequence[int], preprocessing: Preprocessing) -> Tensor:
        missing = sorted(set(rows).difference(self._kept))
        new = dict(zip(missing, self.source.read(missing, preprocessing), strict=True)) if missing else {}
        images = torch.stack([new[row] if row in new else self._kept[row] for row in rows])
        if (len(self._kept) + len(new)) * images[0].nbytes <= self._MOST_BYTES:
            self._kept |= new
        return images

    def stamp(self) -> str:
        return self.source.stamp()


def checked_images(images: Any) -> Tensor:
    """A user's tensor, array or list of tensors as [N, C, H, W], which must be uint8 or floats in [0, 1]."""
    try:
        pixels = (torch.stack(list(images)) if isinstance(images, list | tuple) else torch.as_tensor(images)).detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise EpsballError(
            f"Images must be a path, a data set or a [N, C, H, W] tensor, not {type(images).__name__}."
        ) from error
    shape = tuple(pixels.shape)
    require(len(shape) == 4, f"Images must have shape [N, C, H, W], not {shape}. For one image, use image[None].")
    require(
        shape[1] <= 4 or shape[3] not in (1, 3),
        f"Images of shape {shape} have their channels last. Use images.permute(0, 3, 1, 2).",
    )
    require(
        pixels.dtype == torch.uint8 or pixels.is_floating_point(),
        f"Images must be uint8, or floats in [0, 1], not {pixels.dtype}.",
    )
    if pixels.is_floating_point() and pixels.numel():
        low, high = map(float, pixels.aminmax())
        require(not np.isnan(low), "The images contain NaN.")
        problem = f"Float images must lie in [0, 1], and these span {low:.3g} to {high:.3g}."
        require(
            low >= -_ROUNDING_SLACK, f"{problem} Undo the normalisation, and give its mean and std to epsball.load."
        )
        require(high <= 1 + _ROUNDING_SLACK, f"{problem} Divide by 255, or pass them as uint8.")
    return pixels


def raises(error: type[Exception], read: Callable[..., object], *arguments: object) -> bool:
    try:
        read(*arguments)
    except error:
        return True
    return False


def unreadable(source: Source, rows: Sequence[int], preprocessing: Preprocessing) -> list[int]:
    failed = []
    with bar("Looking for unreadable images", len(rows), shared=False) as advance:
        for chunk in chunks(len(rows), _CHECKED_AT_ONCE):
            if raises(EpsballError, source.read, rows[chunk], preprocessing):
                failed += [row for row in rows[chunk] if raises(EpsballError, source.read, [row], preprocessing)]
            advance(len(rows[chunk]))
    return failed


def stamp_of(paths: Sequence[Path]) -> str:
    return digest([(path.resolve(), (status := path.stat()).st_size, status.st_ctime_ns) for path in paths])


def decode_all(sources: Sequence[Path | bytes], names: Sequence[str], preprocessing: Preprocessing) -> Tensor:
    # Pillow releases the GIL while it decodes, but for thumbnails the threads cost more than they gain.
    are_small = all(isinstance(source, bytes) and len(source) < _SMALL_FILE_BYTES for source in sources)
    with ThreadPoolExecutor(
        torch.get_num_threads(), initializer=on_command_line.set, initargs=(on_command_line.get(),)
    ) as pool:
        mapped = map if are_small else pool.map
        return _stacked(list(mapped(decode, sources, names, [preprocessing] * len(names))), names)


def _stacked(images: Sequence[Tensor], names: Sequence[str]) -> Tensor:
    odd = next(
        (name for image, name in zip(images, names, strict=True) if image.shape[1:] != images[0].shape[1:]), None
    )
    require(
        odd is None,
        f"{odd!r} and {names[0]!r} differ in size, and the model does not say which it wants. Give {option('size')}.",
    )
    channels = max(len(image) for image in images)
    return torch.stack([image.expand(channels, -1, -1) for image in images])
