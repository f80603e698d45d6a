"""Keeping the images that a job makes, for its caller and in its folder."""

from collections.abc import Sequence
from itertools import chain, zip_longest
from pathlib import Path

import torch
from torch import Tensor

from epsball.data.dataset import Dataset
from epsball.data.sources import Tensors
from epsball.evaluation.samples import Samples
from epsball.results import outputs
from epsball.runtime.distributed import process_group


class AdversarialImages:
    """Receives an attack's images, a pool at a time. Those in memory go where the caller's own images are."""

    def __init__(self, data: Dataset, image_shape: Sequence[int], folder: Path | None, in_memory: bool) -> None:
        given = data.source.images if isinstance(data.source, Tensors) else torch.empty(0, *image_shape)
        self.device = given.device
        self.file_names = outputs.png_names(data) if folder else {}
        self._folder = folder
        self._in_memory = in_memory
        self._no_images = given.new_empty(0, *given.shape[1:], dtype=torch.float32)
        self._pools: list[Tensor] = []

    def add(self, ids: Tensor, clean: Tensor, adversarial: Tensor) -> None:
        if self._in_memory:
            self._pools.append(adversarial.to(self.device))
        if self._folder:
            for id_, before, after in zip(ids.tolist(), clean, adversarial, strict=True):
                outputs.write_png(before, self._folder / "clean" / self.file_names[id_])
                outputs.write_png(after, self._folder / "images" / self.file_names[id_])

    def gathered(self) -> Tensor:
        """The images of every process in the data's order, given that the processes took the pools in turn."""
        pools = chain.from_iterable(zip_longest(*process_group().gather(self._pools)))
        return torch.cat([self._no_images, *(pool.to(self.device) for pool in pools if pool is not None)])


def clean_images(samples: Samples, device: torch.device | str, wanted: bool) -> Tensor:
    """All the images as one tensor, in which an evaluation replaces those that it breaks. Empty unless `wanted`."""
    classifier = samples.classifier
    count = len(samples) if wanted else 0
    images = torch.empty(count, *classifier.example.shape[1:], dtype=classifier.dtype, device=device)
    for positions in samples.pools(classifier.batch_size) if wanted else ():
        images[positions] = samples.images(positions).to(device)
    return images
