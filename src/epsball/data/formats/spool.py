"""A temporary file of images that can be read only once, or differently each time."""

import tempfile
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from epsball.core.hashing import digest
from epsball.core.preprocessing import Preprocessing
from epsball.data.decoding import framed, viewed
from epsball.data.formats.arrays import channels_first
from epsball.data.sources import Tensors, stacked
from epsball.runtime.messages import EpsballError, require


class Spool:
    """Images that were read once into a temporary file, so that random transforms cannot change them between passes."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._starts: dict[int, int] = {}
        self._shapes: set[torch.Size] = set()
        self._has_pictures, self._has_floats, self._stamp = False, False, ""

    def __len__(self) -> int:
        return len(self._starts)

    def add(self, row: int, image: Any) -> None:
        if isinstance(image, Image.Image):
            pixels, self._has_pictures = viewed(image, f"number {row}", Preprocessing()), True
        elif isinstance(image, Tensor | np.ndarray):
            pixels = Tensors(channels_first(image, "The data set's images", batched=False)).images[0]
        else:
            raise EpsballError(f"An image is a tensor, an array or a PIL image, not {type(image).__name__}.")
        self._starts[row] = self._file.seek(0, 2)
        self._has_floats |= pixels.is_floating_point()
        self._shapes.add(pixels.shape)
        self._stamp = digest(self._stamp, pixels)
        np.save(self._file, pixels.numpy())

    def read(self, rows: Sequence[int], preprocessing: Preprocessing) -> Tensor:
        """Tensors of one shape keep it, as they would in one big tensor. Others are framed like files."""
        images = []
        for row in rows:
            require(row in self._starts, f"Image {row} of the data set is not in use, and was not read.")
            self._file.seek(self._starts[row])
            image = torch.from_numpy(np.load(self._file))
            images.append(framed(image, preprocessing) if self._has_pictures or len(self._shapes) > 1 else image)
        if self._has_floats:  # whichever rows these are, every read must give one type
            images = [image / 255 if image.dtype == torch.uint8 else image for image in images]
        return stacked(images, [f"image {row}" for row in rows])

    def stamp(self) -> str:
        return self._stamp
