"""Reading a training job's data, and holding some of it out."""

import torch

from epsball.core.rng import Rng
from epsball.data.dataset import Dataset
from epsball.evaluation.samples import Samples
from epsball.models.model import Model
from epsball.runtime.messages import EpsballError, require
from epsball.training.images import ImageSet, gathered

_MOST_HELD_OUT = 1000


def read_images(data: Dataset, model: Model, device: torch.device, title: str) -> ImageSet:
    samples = Samples.of(data, model, device, None)
    if samples.labels is None:
        raise EpsballError(f"The {title} have no labels.")
    like = data.read(data.rows[:1], samples.preprocessing)
    pixels = gathered(f"Reading the {title}", like, len(data), lambda rows: samples.pixels(data.rows[rows]), device)
    return ImageSet(pixels, samples.labels, torch.arange(len(data)))


def held_out_count(images: int, wanted: int | None) -> int:
    count = max(min(_MOST_HELD_OUT, images // 10), 1) if wanted is None else wanted
    require(1 <= count <= images - 2, f"Cannot hold out {count} of {images} images and train on the rest.")
    return count


def split(images: ImageSet, count: int, seed: int) -> tuple[ImageSet, ImageSet]:
    """The images to train on, and `count` others chosen at random."""
    order = Rng.seeded(seed, images.rows).at("held out").integers(2**62).argsort()
    return images.subset(order[count:].sort().values), images.subset(order[:count].sort().values)
