"""Keeping the images that a job makes, for its caller and in its folder."""

from collections.abc import Sequence
from itertools import chain, zip_longest
from pathlib import Path

import torch
from torch import Tensor

from epsball.core.batch import rows_where
from epsball.data.dataset import Dataset
from epsball.data.sources import Tensors
from epsball.evaluation.samples import Samples
from epsball.results import outputs
from epsball.results.adversarial import AdversarialFiles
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


class EvaluationImages:
    """Receives the examples that an evaluation finds. Every other image stands for itself."""

    def __init__(
        self, samples: Samples, labels: Tensor, device: torch.device | str, folder: Path | None, in_memory: bool
    ) -> None:
        self._samples = samples
        self._labels = labels
        self._in_memory = in_memory
        self._files = AdversarialFiles(folder) if folder and process_group().is_main else None
        self._is_missing = torch.ones(len(samples), dtype=torch.bool)
        shape = samples.classifier.example.shape[1:]
        self._images = torch.empty(
            len(samples) if in_memory else 0, *shape, dtype=samples.classifier.dtype, device=device
        )

    def add(self, positions: Tensor, adversarial: Tensor | None = None) -> None:
        self._is_missing[positions] = False
        clean = self._samples.images(positions) if self._files or adversarial is None else adversarial
        adversarial = clean if adversarial is None else adversarial
        if self._in_memory:
            self._images[positions] = adversarial.to(self._images.device)
        if self._files:
            self._files.add(self._samples.ids(positions), self._labels[positions], clean, adversarial)

    def completed(self) -> Tensor:
        """All the images in the data's order, or none if they are not kept in memory."""
        if self._is_missing.any() and (self._in_memory or self._files):
            for positions in rows_where(self._is_missing).split(self._samples.classifier.batch_size):
                self.add(positions)
        if self._files:
            self._files.flush()
        return self._images
