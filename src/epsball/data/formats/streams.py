"""A torch Dataset or DataLoader, or a list of pictures that may differ in size."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils import data as torch_data

from epsball.core.batch import evenly_spread
from epsball.core.preprocessing import Preprocessing
from epsball.data.class_lists import WORDNET_ID
from epsball.data.dataset import Dataset, Label, check_range, many_unreadable, whole_numbers
from epsball.data.decoding import viewed
from epsball.data.formats.arrays import channels_first
from epsball.data.sampling import is_shuffled, sample
from epsball.data.sources import Spool, checked_images, raises
from epsball.runtime.messages import EpsballError, first_line, require, warn

Example = tuple[Any, Any]
"""An image and its label, in any form."""

_PROBED_PAIRS = 48
_IMAGE_KEYS = ("pixel_values", "image", "img", "x")
_LABEL_KEYS = ("label", "labels", "fine_label", "target", "y")


def is_stream(images: Any) -> bool:
    if isinstance(images, list | tuple):
        return not all(isinstance(image, Tensor) and image.shape == images[0].shape for image in images)
    return isinstance(images, torch_data.Dataset | torch_data.DataLoader)


def from_stream(stream: Any, skip: int = 0, limit: int | None = None) -> Dataset:
    """Only the images in use are kept."""
    spool = Spool([Path(one.root) for one in _innermost(stream) if isinstance(getattr(one, "root", None), str | Path)])
    found: dict[int, Label | None] = {}
    source = stream.dataset if isinstance(stream, torch_data.DataLoader) else stream
    has_no_index = isinstance(source, torch_data.IterableDataset)
    examples = _first(stream, skip, limit) if has_no_index else _sampled(stream, source, skip, limit)
    with torch.random.fork_rng(devices=[]):  # a DataLoader draws from the caller's generator
        for row, (image, label) in examples:
            spool.add(row, _pixels(image, row), was_picture=isinstance(image, Image.Image))
            found[row] = _label(label)
    require(bool(found), f"The data set has no images{f' after the first {skip}' if skip else ''}.")
    known = [label for label in found.values() if label is not None]
    require(len(known) in (0, len(found)), "Some of the data set's images have a label, and others have none.")
    count = max(found) + 1
    rows = range(count - len(found), count) if min(found) == count - len(found) else list(found)
    # The rows that were never read still need an entry.
    labels = [known[0] if (label := found.get(row)) is None else label for row in range(count)] if known else []
    names = _class_names(_innermost(stream))
    if (written := _written_classes(names)) and set(labels) <= set(range(len(written))):
        labels = [written[int(label)] for label in labels]
        names = None
    return Dataset(spool, [str(row) for row in range(count)], rows, labels or None, class_names=names)


def _sampled(stream: Any, source: Any, skip: int, limit: int | None) -> Iterator[tuple[int, Example]]:
    indices = _indices(stream)
    check_range(skip, limit, len(indices))
    rows = range(len(indices))[skip:][:limit]
    labels = _labels_if_ordered(stream, source, indices) if len(rows) < len(indices) else None
    chosen = rows if labels is None else sample(range(len(indices)), labels, skip, limit)
    wanted = [indices[row] for row in chosen]
    try:
        yield from zip(chosen, _examples(stream, wanted), strict=False)
    except OSError as error:
        files = getattr(source, "imgs", None)  # ImageFolder's paths
        failed = [
            str(files[index][0]) if files else f"number {index}"
            for index in wanted
            if raises(OSError, source.__getitem__, index)
        ]
        if len(failed) < 2:
            raise
        raise many_unreadable(failed, first_line(error)) from error


def _first(stream: Any, skip: int, limit: int | None) -> Iterator[tuple[int, Example]]:
    """A stream may be endless, so only its start can be taken."""
    check_range(skip, limit, None)
    labels = []
    for row, example in islice(enumerate(_examples(stream, None)), skip, limit and skip + limit):
        labels.append(_label(example[1]))
        yield row, example
    one_class = len(labels) > 1 and len(set(labels)) == 1 and labels[0] is not None
    if len(labels) == limit and (one_class or not is_shuffled(labels)):
        warn("The data set can only be read in order, and seems sorted by class. Its start is no sample: shuffle it.")


def _indices(stream: Any) -> Sequence[Any]:
    """`shuffle` and `drop_last` are for training. Here they would scramble the results, and lose images."""
    if not isinstance(stream, torch_data.DataLoader):
        return range(len(stream))
    if stream.batch_size is None and stream.batch_sampler is not None:
        return [index for batch in stream.batch_sampler for index in batch]
    sampler: Any = stream.sampler
    plain = isinstance(sampler, torch_data.RandomSampler) and not sampler.replacement
    return range(len(sampler)) if plain and len(sampler) == len(sampler.data_source) else list(sampler)


def _labels_if_ordered(stream: Any, source: Any, indices: Sequence[Any]) -> list[Label | None] | None:
    """Reading every item is slow, so that is done only if a few pairs of neighbours show an order."""
    if (listed := _listed_labels(source)) is not None and all(isinstance(index, int) for index in indices):
        return [listed[index] for index in indices]

    def read(some: Sequence[Any]) -> list[Label | None]:
        return [_label(label) for _, label in _examples(stream, some)]

    if len(indices) > 4 * _PROBED_PAIRS:
        starts = evenly_spread(len(indices) - 1, _PROBED_PAIRS).tolist()
        if is_shuffled(read([indices[start + step] for start in starts for step in (0, 1)])):
            return None
    return read(indices)


def _listed_labels(source: Any) -> list[Label] | None:
    """torchvision's data sets list their labels, so no image has to be read."""
    if isinstance(source, torch_data.Subset):
        inner = _listed_labels(source.dataset)
        return inner and [inner[index] for index in source.indices]
    if isinstance(source, torch_data.TensorDataset):
        listed = source.tensors[1:2]
    else:
        listed = tuple(getattr(source, name) for name in ("targets", "labels", "_labels") if hasattr(source, name))
    with suppress(EpsballError, IndexError):
        return list(whole_numbers(listed[0], len(source), "labels"))
    return None


def _examples(stream: Any, indices: Sequence[Any] | None) -> Iterator[Example]:
    if not isinstance(stream, torch_data.DataLoader):
        yield from map(_parts, stream if indices is None else (stream[index] for index in indices))
        return
    size = stream.batch_size
    if size is None and stream.batch_sampler is not None:
        size = len(next(iter(stream.batch_sampler)))
    options = {name: getattr(stream, name) for name in ("num_workers", "collate_fn", "worker_init_fn")}
    for images, labels in map(_parts, torch_data.DataLoader(stream.dataset, size, sampler=indices, **options)):
        if size is None:
            yield images, labels
        else:
            yield from zip(images, [None] * len(images) if labels is None else labels, strict=True)


def _pixels(image: Any, row: int) -> Tensor:
    if isinstance(image, Image.Image):
        return viewed(image, f"number {row}", Preprocessing())
    require(
        isinstance(image, Tensor | np.ndarray),
        f"An image is a tensor, an array or a PIL image, not {type(image).__name__}.",
    )
    return checked_images(channels_first(image, "The data set's images", batched=False))[0]


def _label(label: Any) -> Label | None:
    return label if label is None or isinstance(label, str) else whole_numbers(label, 1, "data set's labels")[0]


def _parts(item: Any) -> Example:
    if isinstance(item, Mapping):
        image = next((item[key] for key in _IMAGE_KEYS if key in item), None)
        require(image is not None, f"The data set's items have the keys {list(item)}. Name two 'image' and 'label'.")
        return image, next((item[key] for key in _LABEL_KEYS if key in item), None)
    if isinstance(item, tuple | list):
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def _innermost(stream: Any) -> list[Any]:
    """The data sets inside any loaders, subsets and concatenations."""
    if isinstance(stream, torch_data.ConcatDataset):
        return [inner for part in stream.datasets for inner in _innermost(part)]
    return _innermost(stream.dataset) if isinstance(stream, torch_data.DataLoader | torch_data.Subset) else [stream]


def _class_names(parts: list[Any]) -> list[str] | None:
    """torchvision's data sets have them, unless a transform has changed the labels."""
    names, *others = (
        None if getattr(one, "target_transform", None) else getattr(one, "classes", None) for one in parts
    )
    is_usable = all(isinstance(name, str) for name in names or ()) and all(other == names for other in others)
    return list(names) if names and is_usable else None


def _written_classes(names: list[str] | None) -> list[Label]:
    """ImageFolder numbers its folders in sorted order, even where their names are the classes' real numbers or ids."""
    if names and all(map(str.isdecimal, names)):
        return [int(name) for name in names]
    return list(names) if names and all(map(WORDNET_ID.fullmatch, names)) else []
