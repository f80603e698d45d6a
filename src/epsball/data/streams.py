"""A torch Dataset or DataLoader, or a list of pictures that may differ in size."""

import re
import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils import data as torch_data

from epsball.data.arrays import channels_first
from epsball.data.dataset import Dataset, Label, whole_numbers
from epsball.data.decoding import framed, viewed
from epsball.data.sources import Tensors, stacked
from epsball.framing import Framing
from epsball.messages import EpsballError, require
from epsball.shards import digest


class Spool:
    """Images that were read once into a temporary file, so that random transforms cannot change them between passes."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._starts: list[int] = []
        self._shapes: set[torch.Size] = set()
        self._has_pictures, self._has_floats, self._stamp = False, False, ""

    def __len__(self) -> int:
        return len(self._starts)

    def append(self, image: Any) -> None:
        if isinstance(image, Image.Image):
            pixels, self._has_pictures = viewed(image, f"number {len(self)}", Framing()), True
        elif isinstance(image, Tensor | np.ndarray):
            pixels = Tensors(channels_first(image, "The data set's images", batched=False)).images[0]
        else:
            raise EpsballError(f"An image is a tensor, an array or a PIL image, not {type(image).__name__}.")
        self._starts.append(self._file.seek(0, 2))
        self._has_floats |= pixels.is_floating_point()
        self._shapes.add(pixels.shape)
        self._stamp = digest(self._stamp, pixels)
        np.save(self._file, pixels.numpy())

    def read(self, rows: Sequence[int], framing: Framing) -> Tensor:
        """Tensors of one shape keep it, as they would in one big tensor. Others are framed like files."""
        images = []
        for row in rows:
            self._file.seek(self._starts[row])
            image = torch.from_numpy(np.load(self._file))
            images.append(framed(image, framing) if self._has_pictures or len(self._shapes) > 1 else image)
        if self._has_floats:  # whichever rows these are, every read must give one type
            images = [image / 255 if image.dtype == torch.uint8 else image for image in images]
        return stacked(images, [f"image {row}" for row in rows])

    def stamp(self) -> str:
        return self._stamp


def is_stream(images: Any) -> bool:
    if isinstance(images, list | tuple):
        return len({image.shape if isinstance(image, Tensor) else None for image in images}) > 1 or any(
            not isinstance(image, Tensor) for image in images
        )
    return isinstance(images, torch_data.Dataset | torch_data.DataLoader)


def from_stream(stream: Any, most: int | None) -> Dataset:
    spool, labels = Spool(), list[Label]()
    with torch.random.fork_rng(devices=[]):  # a DataLoader draws from the caller's generator
        for image, label in islice(_examples(stream), most):
            spool.append(image)
            if label is not None:
                labels += [label] if isinstance(label, str) else whole_numbers(label, 1, "data set's labels")
    require(len(spool) > 0, "The data set has no images.")
    require(len(labels) in (0, len(spool)), "Some of the data set's images have a label, and others have none.")
    rows, names = range(len(spool)), _class_names(stream)
    # ImageFolder numbers its folders in sorted order, even where their names are the classes' real numbers or ids.
    numbers, ids = (names and all(re.fullmatch(form, name) for name in names) for form in ("[0-9]+", "n[0-9]{8}"))
    if names and (numbers or ids) and all(isinstance(label, int) and 0 <= label < len(names) for label in labels):
        labels, names = [(int if numbers else str)(names[int(label)]) for label in labels], None
    return Dataset(spool, [str(row) for row in rows], rows, labels or None, class_names=names)


def _examples(stream: Any) -> Iterator[tuple[Any, Any]]:
    if not isinstance(stream, torch_data.DataLoader):
        in_turn = isinstance(stream, torch_data.IterableDataset)
        yield from map(_parts, stream if in_turn else (stream[index] for index in range(len(stream))))
        return
    if stream.batch_size is None and stream.batch_sampler is None:
        yield from map(_parts, stream)
        return
    for batch in _whole_and_in_order(stream):
        images, labels = _parts(batch)
        yield from zip(images, [None] * len(images) if labels is None else labels, strict=True)


def _whole_and_in_order(loader: Any) -> Any:
    """`shuffle` and `drop_last` are for training. Here they would scramble the results, and lose images."""
    sampler = loader.sampler
    if loader.batch_size is None:
        return loader
    plain = (
        isinstance(sampler, torch_data.RandomSampler)
        and not sampler.replacement
        and len(sampler) == len(loader.dataset)
    )
    keeps = not plain and not isinstance(loader.dataset, torch_data.IterableDataset)
    options = {name: getattr(loader, name) for name in ("batch_size", "num_workers", "collate_fn", "worker_init_fn")}
    return torch_data.DataLoader(loader.dataset, sampler=sampler if keeps else None, **options)


def _parts(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        image, label = (
            next((item[key] for key in keys if key in item), None)
            for keys in (("pixel_values", "image", "img", "x"), ("label", "labels", "fine_label", "target", "y"))
        )
        require(image is not None, f"The data set's items have the keys {list(item)}. Name two 'image' and 'label'.")
        return image, label
    if isinstance(item, tuple | list):
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def _class_names(stream: Any) -> list[str] | None:
    """torchvision's data sets have them, unless a transform has changed the labels."""
    while isinstance(stream, torch_data.DataLoader | torch_data.Subset):
        stream = stream.dataset
    names = getattr(stream, "classes", None) if getattr(stream, "target_transform", None) is None else None
    return list(names) if names and all(isinstance(name, str) for name in names) else None
