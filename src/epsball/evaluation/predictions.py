"""What models answer for images. Each answer is worked out once, and found again by the image's pixels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from epsball.core.hashing import digest
from epsball.core.losses import pick, predictions, rivals
from epsball.evaluation.cache import ResultCache
from epsball.models.classifier import Classifier
from epsball.results.shards import Record, as_rows
from epsball.runtime.isolation import seed_models
from epsball.runtime.messages import some_of, warn

RIVALS = 9
"""How many other classes an evaluation tries as targets, as in AutoAttack."""


@dataclass(frozen=True)
class Predictions:
    """One model's answers, with a row for each image."""

    most: Tensor
    """The likeliest class, or `NO_ANSWER`."""
    least: Tensor
    rivals: Tensor
    """The next likeliest classes."""
    gaps: Tensor
    """How far each rival's logit lies below that of the answer."""

    @classmethod
    def of(cls, records: Sequence[Record], classes: int) -> "Predictions":
        def column(name: str, dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.tensor([record[name] for record in records], dtype=dtype).view(len(records), *shape)

        width = min(RIVALS, classes - 1)
        return cls(
            column("most", torch.long),
            column("least", torch.long),
            column("rivals", torch.long, width),
            column("gaps", torch.get_default_dtype(), width),
        )


class CachedPredictor:
    def __init__(self, cache: ResultCache, seed: int) -> None:
        self._cache = cache
        self._seed = seed
        self._table = cache.shards.table("verdicts")

    def __call__(
        self,
        classifiers: Sequence[Classifier],
        kind: Literal["clean", "adversarial"],
        hashes: Sequence[str],
        read_images: Callable[[], Tensor],
        first_id: int,
    ) -> list[list[Record]]:
        """For each classifier, a record of `Predictions` for each image. The images are read only if one is missing."""
        answers: list[list[Record]] = []
        new: list[Record] = []
        for classifier in classifiers:
            model_key = self._cache.key(classifier)
            seed = classifier.capabilities.random and self._seed
            keys = [digest(model_key, seed, pixels) if model_key else "" for pixels in hashes]
            records = [self._table.get(key) or {} for key in keys]
            if missing := [index for index, record in enumerate(records) if not record]:
                images = classifier.place(read_images()[missing])
                for index, record in zip(missing, self._classify(classifier, kind, images, first_id), strict=True):
                    records[index] = record | {"key": keys[index]}
                new += [records[index] for index in missing if model_key]
            answers.append(records)
        self._table.add(new)
        return answers

    def _classify(self, classifier: Classifier, kind: str, images: Tensor, first_id: int) -> list[Record]:
        is_random = classifier.capabilities.random
        seed_models(self._seed + first_id, classifier.device)  # a random model's draws must not depend on history
        logits = scores = classifier.logits_in_batches(images) if is_random else classifier.verdict(images)
        if is_random:  # votes decide, but do not rank the classes that got none
            seed_models(self._seed + first_id, classifier.device)
            scores = classifier.verdict(images)
        self._cache.witness(classifier, kind, images, scores)
        most = predictions(scores)
        found = Predictions(most, scores.argmin(1), *rivals_and_gaps(logits, most.clamp_min(0)))
        return as_rows({name: values.tolist() for name, values in vars(found).items()})


def rivals_and_gaps(logits: Tensor, answers: Tensor) -> tuple[Tensor, Tensor]:
    others = rivals(logits, answers, RIVALS)
    return others, pick(logits, answers)[:, None] - logits.gather(1, others)


def warn_of_no_answer(model: str, images: Sequence[str]) -> None:
    if images:
        warn(
            f"{model} gave no answer, only NaN or infinite scores or an unknown class, for {len(images)} images, "
            f"clean or attacked: {some_of(images, 3)}. No answer counts as a wrong one."
        )
