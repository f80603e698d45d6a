"""Labelling generated images, and keeping the ones that are wanted."""

import time
from itertools import chain

import torch
from torch import Tensor

from epsball.generation.sampling import Generator
from epsball.generation.shards import Shards
from epsball.messages import EpsballError, some_of
from epsball.models.classifier import Classifier
from epsball.progress import bar
from epsball.team import team

_SECONDS_PER_SHARD = 60
_MOST_DRAWS_PER_IMAGE = 50


def fill(
    shards: Shards, generator: Generator, labeller: Classifier, count: int, min_confidence: float, balance: bool
) -> None:
    """Draws until the folder holds `count` images. An interruption loses at most a minute's work."""
    quotas = _quotas(count, labeller.classes) if balance else torch.full_like(shards.counts, count)
    saved_at = time.monotonic()
    with bar("Generating", max(count - shards.kept, 0), shared=False) as advance:
        while shards.kept < count:
            if shards.drawn >= _MOST_DRAWS_PER_IMAGE * count:
                shards.flush()
                short = some_of((shards.counts < quotas).nonzero()[:, 0].tolist())
                raise EpsballError(
                    f"Only {shards.kept} of {shards.drawn} images were kept, and the classes {short} are still short. "
                    "Check that the labeller knows these images, or relax --min-confidence or --balance."
                )
            # Batches always start at multiples of their size, so a resumed run repeats the same arithmetic.
            start = shards.drawn - shards.drawn % generator.batch_size + team().rank * generator.batch_size
            ids = range(start, start + generator.batch_size)
            images = generator(ids)
            confidences, labels = labeller.logits_in_batches(labeller.place(images)).softmax(1).max(1)
            drawn = list(zip(ids, map(Tensor.clone, images), labels.tolist(), confidences.tolist(), strict=True))
            for id_, image, label, confidence in chain(*team().gather(drawn)):
                if id_ < shards.drawn or shards.kept == count:
                    continue
                shards.drawn = id_ + 1
                if confidence >= min_confidence and shards.counts[label] < quotas[label]:
                    shards.add(id_, image, label, confidence)
                    advance(1)
            if time.monotonic() - saved_at >= _SECONDS_PER_SHARD:
                shards.flush()
                saved_at = time.monotonic()
    shards.flush()


def _quotas(count: int, classes: int) -> Tensor:
    return count // classes + (torch.arange(classes) < count % classes)
