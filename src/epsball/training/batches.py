"""An epoch's minibatches and their augmentation. Both depend on the seed, and not on the number of processes."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from epsball.core.batch import per_image
from epsball.core.rng import Rng
from epsball.models.classifier import Classifier
from epsball.runtime.distributed import process_group
from epsball.runtime.messages import require
from epsball.training.plan import Plan
from epsball.training.training_data import ImageSet

_FIRST_GENERATED_ID = 2**40


def steps_per_epoch(real: ImageSet, plan: Plan) -> int:
    """Generated images take the place of real ones in each batch, so they add no steps."""
    return max(len(real) // plan.batch_size, 1)


def minibatches(
    real: ImageSet, generated: ImageSet | None, plan: Plan, classifier: Classifier, site: tuple[int, int]
) -> Iterator[list[Tensor]]:
    """This process's share of each batch: pixels, labels and ids, on the device. `site` is the phase and its epoch."""
    size = min(plan.batch_size, len(real))
    processes = process_group().size
    require(size >= 2 * processes, f"A batch of {size} images is too small for {processes} processes.")
    steps = steps_per_epoch(real, plan)
    generated_size = min(round(size * plan.generated_share), size - 1) if generated else 0
    real_size = size - generated_size
    sources = [_own_share(real, _shuffled(real, (steps, real_size), plan.seed, site), classifier)]
    if generated and generated_size:
        order = _shuffled(generated, (steps, generated_size), plan.seed + 1, site)
        sources.append(_own_share(generated, order, classifier, first_id=_FIRST_GENERATED_ID, first_column=real_size))
    for parts in zip(*sources, strict=True):
        yield [torch.cat(tensors) for tensors in zip(*parts, strict=True)]


def _shuffled(images: ImageSet, shape: tuple[int, int], seed: int, site: tuple[int, int]) -> Tensor:
    """[steps, images per step] positions: shuffled passes over the images, as many as it takes."""
    rng = Rng.seeded(seed, images.rows).at("order", *site)
    count = math.prod(shape)
    passes = [rng.at(turn).integers(2**62).argsort() for turn in range(math.ceil(count / len(images)))]
    return torch.cat(passes)[:count].view(shape)


def _own_share(
    images: ImageSet, order: Tensor, classifier: Classifier, first_id: int = 0, first_column: int = 0
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """The processes take a whole batch's columns in turn. Indices move to the pixels once, not at each step."""
    group = process_group()
    rows = images.rows[order[:, (group.rank - first_column) % group.size :: group.size]]
    for ids, labels in zip(rows.to(images.pixels.device), images.labels[rows].to(images.pixels.device), strict=True):
        yield classifier.place(images.pixels[ids]), labels.to(classifier.device), ids.to(classifier.device) + first_id


def mirrored(ids: Tensor, seed: int, epoch: int) -> Tensor:
    """1 for half of the images. Each shows its other side in the next epoch, which beats chance (Jordan, 2024)."""
    return (Rng.seeded(seed, ids).at("flip").integers(2) + epoch) % 2


def augmented(images: Tensor, kind: str, flips: Tensor, rng: Rng) -> Tensor:
    """Mirrors the images that `flips` marks, and with "crop" also shifts each by up to an eighth of its side."""
    if kind == "none":
        return images
    images = images.lerp(images.flip(3), per_image(flips.to(images.dtype)))
    if kind == "crop":
        for axis in (2, 3):
            length = images.shape[axis]
            shifts = rng.at("shift", axis).integers(2 * (length // 8) + 1) - length // 8
            source = (torch.arange(length, device=images.device) + shifts[:, None]).abs()
            source = length - 1 - (length - 1 - source).abs()  # reflected at both edges
            along_axis = (-1, 1) if axis == 2 else (1, -1)
            images = images.gather(axis, source.view(len(images), 1, *along_axis).expand_as(images))
    return images
