"""The sets of images that training reads, holds out, relabels or perturbs, kept where they are quickest to reach."""

import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from epsball.attacks.searches.ascent import Ascent
from epsball.core.batch import chunks
from epsball.core.rng import Rng
from epsball.core.threats import Threat
from epsball.data.dataset import Dataset
from epsball.evaluation.samples import Samples
from epsball.models.classifier import Classifier
from epsball.models.fast.model import FastModel
from epsball.models.model import Model
from epsball.runtime.messages import EpsballError, require, warn
from epsball.runtime.progress import bar
from epsball.training.step import perturbed

MOST_HELD_OUT = 1000
_MOST_IN_MEMORY = 2**31
_VALUES_AT_ONCE = 2**21


@dataclass(frozen=True)
class ImageSet:
    """`rows` picks the images in use, so subsets share their pixels."""

    pixels: Tensor
    labels: Tensor
    rows: Tensor

    def __len__(self) -> int:
        return len(self.rows)

    def subset(self, positions: Tensor) -> "ImageSet":
        return replace(self, rows=self.rows[positions])

    def take(self, positions: Tensor | slice) -> tuple[Tensor, Tensor]:
        rows = self.rows[positions]
        return self.pixels[rows.to(self.pixels.device)], self.labels[rows]


@dataclass(frozen=True)
class TrainingData:
    real: ImageSet
    validation: ImageSet
    test: ImageSet
    generated: ImageSet | None
    unseen_generated: ImageSet | None
    """Generated images that are not trained on."""
    source: Model | None
    """The model that transferred examples are made on."""

    def class_shares(self, generated_share: float, classes: int) -> Tensor:
        """Of the images in a batch."""

        def shares(images: ImageSet) -> Tensor:
            return images.labels[images.rows].bincount(minlength=classes) / len(images)

        return shares(self.real).lerp(shares(self.generated or self.real), generated_share)


def read_images(data: Dataset, model: Model, device: torch.device, title: str) -> ImageSet:
    samples = Samples.of(data, model, device, None)
    if samples.labels is None:
        raise EpsballError(f"The {title} have no labels.")
    like = data.read(data.rows[:1], samples.preprocessing)
    pixels = _gathered(f"Reading the {title}", like, len(data), lambda rows: samples.pixels(data.rows[rows]), device)
    return ImageSet(pixels, samples.labels, torch.arange(len(data)))


def held_out_count(images: int, wanted: int | None) -> int:
    count = max(min(MOST_HELD_OUT, images // 10), 1) if wanted is None else wanted
    require(1 <= count <= images - 2, f"Cannot hold out {count} of {images} images and train on the rest.")
    return count


def split(images: ImageSet, count: int, seed: int) -> tuple[ImageSet, ImageSet]:
    """The images to train on, and `count` others chosen at random."""
    order = Rng.seeded(seed, images.rows).at("held out").integers(2**62).argsort()
    return images.subset(order[count:].sort().values), images.subset(order[:count].sort().values)


def relabelled(images: ImageSet, classifier: Classifier) -> ImageSet:
    """The images with the model's answers as their labels, apart from those for which it has none."""
    labels = images.labels.clone()
    for rows in chunks(len(images), classifier.batch_size):
        labels[images.rows[rows]] = classifier.predict(classifier.place(images.take(rows)[0])).cpu()
    answered = labels[images.rows] >= 0
    name = classifier.model.name
    require(bool(answered.any()), f"{name} returns NaN for every generated image, so it cannot label them.")
    if not answered.all():
        warn(f"{name} returns NaN for {int((~answered).sum())} of {len(images)} generated images, which are left out.")
    return replace(images, labels=labels).subset(answered)


def perturbed_once(images: ImageSet, fast_model: FastModel, search: Ascent, threat: Threat, seed: int) -> ImageSet:
    """A fixed adversarial training set, kept in half precision."""
    classifier = fast_model.classifier
    device = classifier.device

    def attacked(rows: slice) -> Tensor:
        pixels, labels = images.take(rows)
        rng = Rng.seeded(seed, images.rows[rows].to(device)).at("once")
        return perturbed(fast_model, search, threat, classifier.place(pixels), labels.to(device), rng)

    pixels = _gathered("Perturbing the training set", classifier.example.half(), len(images), attacked, device)
    return ImageSet(pixels, images.labels[images.rows], torch.arange(len(images)))


def _gathered(title: str, like: Tensor, count: int, read: Callable[[slice], Tensor], device: torch.device) -> Tensor:
    """`count` images shaped like the batch `like`: on a GPU if they fit easily, in a mapped file if they are many."""
    shape = (count, *like.shape[1:])
    size = math.prod(shape) * like.dtype.itemsize
    if like.dtype != torch.float64 and size < _free_memory(device) / 4:  # not every device has float64
        pixels = torch.empty(shape, dtype=like.dtype, device=device)
    elif size > _MOST_IN_MEMORY:
        with tempfile.TemporaryFile() as file:
            pixels = torch.from_numpy(np.memmap(file, np.uint8, "w+", shape=size)).view(like.dtype).view(shape)
    else:
        pixels = torch.empty(shape, dtype=like.dtype)
    with bar(title, count, shared=False) as advance:
        for rows in chunks(count, max(_VALUES_AT_ONCE // like[0].numel(), 1)):
            pixels[rows] = read(rows)
            advance(rows.stop - rows.start)
    return pixels


def _free_memory(device: torch.device) -> int:
    """0 for the CPU, and for devices that share its memory."""
    module = torch.get_device_module(device)
    return int(module.mem_get_info(device)[0]) if hasattr(module, "mem_get_info") else 0
