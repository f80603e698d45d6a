"""Where pixels come from. Each source reads only the rows that it is asked for."""

import bisect
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from epsball.core.batch import chunks
from epsball.core.hashing import digest
from epsball.core.preprocessing import Preprocessing
from epsball.data.decoding import decode, framed
from epsball.runtime.messages import EpsballError, first_line, require
from epsball.runtime.progress import bar

_ROUNDING_SLACK = 1e-5
_SMALL_FILE_BYTES = 20_000
_CHECKED_AT_ONCE = 32


class Source(Protocol):
    def read(self, rows: Sequence[int], preprocessing: Preprocessing) -> Tensor:
        """[len(rows), C, H, W], as uint8 or as floats in [0, 1]."""

    def stamp(self) -> str:
        """Changes when the pixels may have, and is quicker than decoding them."""


class Tensors:
    """Images that are already in memory. They keep their size; the model resizes them."""

    def __init__(self, images: Any) -> None:
        try:
            joined = torch.stack(list(images)) if isinstance(images, list | tuple) else torch.as_tensor(images)
        except (TypeError, ValueError, RuntimeError) as error:
            raise EpsballError(
                f"Images must be a path, a data set or a [N, C, H, W] tensor, not {type(images).__name__}."
            ) from error
        self.images = joined.detach()
        shape = tuple(self.images.shape)
        require(len(shape) == 4, f"Images must have shape [N, C, H, W], not {shape}. For one image, use image[None].")
        require(
            shape[1] <= 4 or shape[3] not in (1, 3),
            f"Images of shape {shape} have their channels last. Use images.permute(0, 3, 1, 2).",
        )
        require(
            self.images.dtype == torch.uint8 or self.images.is_floating_point(),
            f"Images must be uint8, or floats in [0, 1], not {self.images.dtype}.",
        )
        if self.images.is_floating_point() and self.images.numel():
            low, high = map(float, self.images.aminmax())
            require(not np.isnan(low), "The images contain NaN.")
            cure = (
                "Undo the normalisation, and give its mean and std to epsball.load."
                if low < -_ROUNDING_SLACK
                else "Divide by 255, or pass them as uint8."
            )
            in_range = low >= -_ROUNDING_SLACK and high <= 1 + _ROUNDING_SLACK
            require(in_range, f"Float images must lie in [0, 1], and these span {low:.3g} to {high:.3g}. {cure}")

    def read(self, rows: Sequence[int], preprocessing: Preprocessing) -> Tensor:
        images = self.images[torch.as_tensor(rows, dtype=torch.long)]
        return images.clamp_(0, 1) if images.is_floating_point() else images

    def stamp(self) -> str:
        return digest(self.images)


class Pictures:
    """uint8 [N, C, H, W] images from a file, which are framed as separate files would be."""

    def __init__(self, images: Tensor) -> None:
        self._images = images

    def read(self, rows: Sequence[int], preprocessing: Preprocessing) -> Tensor:
        return torch.stack([framed(self._images[row], preprocessing) for row in rows]).contiguous()

    def stamp(self) -> str:
        return digest(self._images)


class Files:
    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = paths

    def read(self, rows: Sequence[int], preprocessing: Preprocessing) -> Tensor:
        return _decode_all([self.paths[row] for row in rows], [str(self.paths[row]) for row in rows], preprocessing)

    def stamp(self) -> str:
        return _stamp(self.paths)


class ParquetColumn:
    """Encoded pictures in a column of Parquet files. Reading in rising order makes one pass over them."""

    _ROWS_PER_READ = 128

    def __init__(self, paths: Sequence[Path], counts: Sequence[int], column: str) -> None:
        self.paths, self._column = paths, column
        self._starts = np.cumsum([0, *counts]).tolist()
        self._batches: Iterator[tuple[int, list[Any]]] = iter(())
        self._first, self._held = 0, list[Any]()

    def read(self, rows: Sequence[int], preprocessing: Preprocessing) -> Tensor:
        encoded = {row: self._bytes(row) for row in sorted(rows)}
        return _decode_all([encoded[row] for row in rows], [f"row {row}" for row in rows], preprocessing)

    def stamp(self) -> str:
        return _stamp(self.paths)

    def _bytes(self, row: int) -> bytes:
        if not self._held or not self._first <= row < self._first + 100 * self._ROWS_PER_READ:
            self._batches, self._first, self._held = self._stream_from(row), 0, []
        while not self._first <= row < self._first + len(self._held):
            try:
                self._first, self._held = next(self._batches)
            except (OSError, ValueError) as error:
                self._held = []  # the stream has ended, so the next read starts another
                raise EpsballError(f"Row {row} of the Parquet data is damaged: {first_line(error)}") from error
        cell = self._held[row - self._first]
        encoded = cell.get("bytes") if isinstance(cell, dict) else cell
        if not isinstance(encoded, bytes):
            raise EpsballError(f"Row {row} of the Parquet data holds no image bytes.")
        return encoded

    def _stream_from(self, row: int) -> Iterator[tuple[int, list[Any]]]:
        import pyarrow.parquet as pq

        for index in range(bisect.bisect_right(self._starts, row) - 1, len(self.paths)):
            with pq.ParquetFile(self.paths[index], buffer_size=2**20, pre_buffer=False) as file:
                start = self._starts[index]
                for group in range(file.num_row_groups):
                    if start + (size := file.metadata.row_group(group).num_rows) <= row:
                        start += size
                        continue
                    for batch in file.iter_batches(self._ROWS_PER_READ, [group], [self._column], use_threads=False):
                        yield start, batch.column(0).to_pylist()
                        start += len(batch)


class Remembering:
    """Keeps decoded images, up to a fixed amount of memory, for jobs that come back to them."""

    _MOST_BYTES = 2**29

    def __init__(self, source: Source) -> None:
        self._source = source
        self._kept: dict[int, Tensor] = {}

    def read(self, rows: Sequence[int], preprocessing: Preprocessing) -> Tensor:
        missing = sorted(set(rows).difference(self._kept))
        new = dict(zip(missing, self._source.read(missing, preprocessing), strict=True)) if missing else {}
        images = torch.stack([new[row] if row in new else self._kept[row] for row in rows])
        if (len(self._kept) + len(new)) * images[0].nbytes <= self._MOST_BYTES:
            self._kept |= new
        return images

    def stamp(self) -> str:
        return self._source.stamp()


def unreadable(source: Source, rows: Sequence[int], preprocessing: Preprocessing) -> list[int]:
    def fails(some: Sequence[int]) -> bool:
        try:
            source.read(some, preprocessing)
        except EpsballError:
            return True
        return False

    failed = []
    with bar("Looking for unreadable images", len(rows), shared=False) as advance:
        for chunk in chunks(len(rows), _CHECKED_AT_ONCE):
            if fails(rows[chunk]):
                failed += [row for row in rows[chunk] if fails([row])]
            advance(len(rows[chunk]))
    return failed


def _stamp(paths: Sequence[Path]) -> str:
    return digest([(path.resolve(), (status := path.stat()).st_size, status.st_ctime_ns) for path in paths])


def _decode_all(sources: Sequence[Path | bytes], names: Sequence[str], preprocessing: Preprocessing) -> Tensor:
    # Pillow releases the GIL while it decodes, but for thumbnails the threads cost more than they gain.
    if all(isinstance(source, bytes) and len(source) < _SMALL_FILE_BYTES for source in sources):
        images = [decode(source, name, preprocessing) for source, name in zip(sources, names, strict=True)]
    else:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            images = list(pool.map(lambda source, name: decode(source, name, preprocessing), sources, names))
    return stacked(images, names)


def stacked(images: Sequence[Tensor], names: Sequence[str]) -> Tensor:
    for image, name in zip(images, names, strict=True):
        require(
            image.shape[1:] == images[0].shape[1:],
            f"{name!r} and {names[0]!r} differ in size, and the model does not say which it wants. Give --size.",
        )
    channels = max(len(image) for image in images)
    return torch.stack([image.expand(channels, -1, -1) for image in images])
