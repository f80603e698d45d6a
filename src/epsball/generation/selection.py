"""Labelling generated images, and keeping the ones that are wanted."""

import math
import time
from collections.abc import Iterator
from itertools import chain

import torch
from torch import Tensor

from epsball.core.batch import rows_where
from epsball.core.losses import pick
from epsball.core.preprocessing import Preprocessing
from epsball.data.decoding import decode
from epsball.generation.sampling import Generator
from epsball.generation.shards import GeneratedShards
from epsball.models.classifier import Classifier
from epsball.runtime.distributed import process_group
from epsball.runtime.messages import DifferentJob, EpsballError, option, require, some_of, warn
from epsball.runtime.progress import bar

_SECONDS_PER_SHARD = 60
_MOST_DRAWS_PER_IMAGE = 50
_REDRAWN = 3
_MOST_LEVELS_APART = 8
"""On average, between an image and the same one drawn in another precision."""


def count_classes(generator: Generator, labeller: Classifier | None) -> int:
    """A conditional generator's class is the label, and a labeller only says how sure it is of that."""
    if labeller is None:
        require(bool(generator.conditions), f"This generator takes no class, so it needs {option('labeller')}.")
        return len(generator.conditions)
    require(
        len(generator.conditions) in (0, labeller.classes),
        f"The generator draws {len(generator.conditions)} classes, and {labeller.model.name} has {labeller.classes}. "
        f"Name its class for each of the labeller's, in order, with {option('conditions', flag='condition')}.",
    )
    return labeller.classes


def check_same_work(shards: GeneratedShards, generator: Generator, labeller: Classifier | None) -> None:
    """Hashes cannot see code, so a few stored images are labelled again, and drawn again if their shard says little."""
    if not shards.sample:
        return
    images = torch.stack(
        [decode(row["image"]["bytes"], row["image"]["path"], Preprocessing()) for row in shards.sample]
    )
    if not shards.has_settings:
        stored = images[:_REDRAWN]
        again = generator([row["id"] for row in shards.sample[:_REDRAWN]])
        if again.shape != stored.shape or (again.float() - stored).abs().mean() > _MOST_LEVELS_APART:
            raise DifferentJob(
                f"The generator now draws other images than the stored ones. Choose another {option('out')}."
            )
    if labeller is None:
        return
    labels = torch.tensor([[row["label"]] for row in shards.sample])
    confidences = torch.tensor([row["confidence"] for row in shards.sample])
    now = _probabilities(labeller, images)
    of_label = now.gather(1, labels)[:, 0]
    gaps = torch.maximum((of_label if generator.conditions else now.amax(1)) - confidences, confidences - of_label)
    if not (gaps.mean() < 0.4 if labeller.capabilities.random else gaps.max() < 2e-3):
        raise DifferentJob(
            f"{labeller.model.name} now labels the stored images otherwise, so it is another labeller. "
            f"Choose another {option('out')}."
        )


def _probabilities(labeller: Classifier, images: Tensor) -> Tensor:
    """NaN for an image that gets no finite answer."""
    return labeller.logits_in_batches(labeller.place(images)).softmax(1).cpu()


def fill(
    shards: GeneratedShards,
    generator: Generator,
    labeller: Classifier | None,
    count: int,
    min_confidence: float,
    balance: bool,
) -> None:
    """Draws until the folder holds `count` images. An interruption loses at most a minute's work."""
    quotas = _quotas(count, len(shards.counts)) if balance else torch.full_like(shards.counts, count)
    saved_at = time.monotonic()
    unlabelled = 0
    name = labeller and labeller.model.name
    with bar("Generating", max(count - shards.kept, 0), shared=False) as advance:
        while shards.kept < count:
            if shards.drawn >= _MOST_DRAWS_PER_IMAGE * count:
                shards.flush()
                short = some_of(rows_where(shards.counts < quotas).tolist())
                cause = f"{name} gave no finite answer for {unlabelled}. " if unlabelled else ""
                raise EpsballError(
                    f"Only {shards.kept} of {shards.drawn} images were kept, and the classes {short} are still short. "
                    f"{cause}Check that the labeller knows these images, or relax "
                    f"{option('min_confidence')} or {option('balance')}."
                )
            for id_, image, label, confidence in _next_images(generator, labeller, shards.drawn):
                if id_ < shards.drawn or shards.kept == count:
                    continue
                shards.drawn = id_ + 1
                if confidence is not None and math.isnan(confidence):
                    unlabelled += 1
                elif (confidence is None or confidence >= min_confidence) and shards.counts[label] < quotas[label]:
                    shards.add(id_, image, label, confidence)
                    advance(1)
            if time.monotonic() - saved_at >= _SECONDS_PER_SHARD:
                shards.flush()
                saved_at = time.monotonic()
    shards.flush()
    if unlabelled:
        warn(f"{name} gave no finite answer for {unlabelled} generated images, which were dropped.")


def _next_images(
    generator: Generator, labeller: Classifier | None, next_id: int
) -> Iterator[tuple[int, Tensor, int, float | None]]:
    """A batch from each process, with ids, labels and confidences.

    Batches always start at multiples of their size, so a resumed run repeats the same arithmetic.
    """
    start = (next_id // generator.batch_size + process_group().rank) * generator.batch_size
    ids = range(start, start + generator.batch_size)
    images = generator(ids)
    labels = generator.labels(ids)
    confidences: list[float | None] = [None] * len(ids)
    if labeller is not None:
        probabilities = _probabilities(labeller, images)
        labels = probabilities.argmax(1) if labels is None else labels
        confidences = pick(probabilities, labels).tolist()
    assert labels is not None
    drawn = list(zip(ids, map(Tensor.clone, images), labels.tolist(), confidences, strict=True))
    return chain(*process_group().gather(drawn))


def _quotas(count: int, classes: int) -> Tensor:
    return count // classes + (torch.arange(classes) < count % classes)
