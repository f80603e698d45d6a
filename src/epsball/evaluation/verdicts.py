"""What models answer for images. Each answer is worked out once, and found again by the image's pixels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from epsball.core.hashing import digest
from epsball.core.losses import predictions
from epsball.evaluation.cache import ResultCache
from epsball.evaluation.samples import Samples
from epsball.models.classifier import Classifier
from epsball.results.shards import Record
from epsball.runtime.distributed import process_group
from epsball.runtime.isolation import seed_models
from epsball.runtime.progress import bar


class Judges:
    def __init__(self, cache: ResultCache, seed: int) -> None:
        self._cache, self._seed = cache, seed
        self._table = cache.shards.table("verdicts")
        self.hashes = cache.shards.hashes

    def __call__(
        self,
        judges: Sequence[Classifier],
        kind: str,
        hashes: Sequence[str],
        images: Callable[[], Tensor],
        first_id: int,
    ) -> list[Tensor]:
        """For each judge, [images, 2]: the likeliest and the least likely class. `kind` is clean or adversarial."""
        answers, new = [], list[Record]()
        for judge in judges:
            model_key = self._cache.key(judge)
            keys = [
                model_key and digest(model_key, judge.capabilities.random and self._seed, hash_) for hash_ in hashes
            ]
            rows = [self._table.get(key or "") for key in keys]
            if missing := [index for index, row in enumerate(rows) if row is None]:
                seed_models(self._seed + first_id, judge.device)  # a random model's draws must not depend on history
                batch = judge.place(images()[missing])
                scores = judge.verdict(batch)
                self._cache.witness(judge, kind, batch, scores)
                for index, most, least in zip(
                    missing, predictions(scores).tolist(), scores.argmin(1).tolist(), strict=True
                ):
                    rows[index] = row = {"key": keys[index], "most": most, "least": least}
                    new += [row] if model_key else []
            answers.append(torch.tensor([(row["most"], row["least"]) for row in rows if row]))
        self._table.add(new)
        return answers


@dataclass(frozen=True)
class CleanPass:
    hashes: list[str]
    answers: dict[Classifier, Tensor]
    """As `Judges` gives them."""

    @classmethod
    def of(cls, samples: Samples, classifiers: Sequence[Classifier], judges: Judges, pool: int) -> "CleanPass":
        """Reads every image, which also finds a damaged file before the long work."""
        found = []
        with bar("Classifying clean images", len(samples)) as advance:
            for positions in process_group().share(list(samples.pools(pool))):
                images = samples.images(positions)
                hashes = judges.hashes(images)
                answers = judges(classifiers, "clean", hashes, lambda: images, int(samples.ids(positions[:1])))  # noqa: B023
                found.append((int(positions[0]), hashes, torch.stack(answers)))
                advance(len(positions))
        parts = sorted((part for share in process_group().gather(found) for part in share), key=lambda part: part[0])
        answers_ = torch.cat([torch.zeros(len(classifiers), 0, 2).long(), *(part[2] for part in parts)], 1)
        return cls([hash_ for part in parts for hash_ in part[1]], dict(zip(classifiers, answers_, strict=True)))
