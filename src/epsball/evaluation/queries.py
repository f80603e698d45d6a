"""A hard limit on the calls of a model: what it leaves for a search, and which image each call is booked to."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import pandas as pd
import torch
from torch import Tensor

from epsball.attacks.attack import Attack
from epsball.attacks.catalogue import label_attack, parse_attack
from epsball.attacks.searches.labels.base import LabelSearch
from epsball.attacks.searches.square import Square
from epsball.core.threats import Threat
from epsball.data.dataset import Dataset
from epsball.evaluation.cache import ResultCache
from epsball.models.classifier import VOTES, Classifier
from epsball.models.meter import metered
from epsball.models.model import Model
from epsball.results.shards import Record
from epsball.runtime.distributed import process_group
from epsball.runtime.messages import option, require

_DIAGNOSIS = 24
"""Calls that the diagnosis, the hashes and a report's pictures take at most. It is fixed, so that a resumed job gives
its searches what they had before."""
_LABEL_SAMPLE = 32
_ROUNDING_CHECKS, _SUCCESS_CHECKS = 7, 4


def with_limit(model: Model, queries: int, data: Dataset) -> Model:
    has_written_labels = data.labels is not None and data.label_base is None
    checks = _DIAGNOSIS + has_written_labels * _LABEL_SAMPLE
    return metered(model, queries, len(data), checks * process_group().size)


def black_box_attack(classifier: Classifier, threat: Threat) -> Attack:
    """For a fixed budget. Scores tell more than labels do, but less than a helper."""
    is_better_on_scores = classifier.output.has_scores and classifier.helper is None
    on_labels = None if is_better_on_scores else label_attack(threat, within_budget=True)
    return on_labels or parse_attack("square")


def within_limit(attack: Attack, classifier: Classifier, quantize: bool = False, runs: int = 1) -> Attack:
    """The attack with as many steps as are left for each of its `runs` on an image."""
    if (meter := classifier.meter) is None:
        return attack
    search = attack.search
    require(
        isinstance(search, LabelSearch | Square) and attack.restarts == 1 and not attack.rivals,
        f"{attack.name} cannot keep to {option('queries')}. Use cgba, rays or square, without restarts.",
    )
    passes = VOTES if classifier.capabilities.random else 1
    # The clean image and the last one are classified too.
    left = meter.limit // passes - math.ceil(meter.checks / max(meter.images, 1)) - 2
    left = left // runs - quantize * _ROUNDING_CHECKS - isinstance(search, Square) * _SUCCESS_CHECKS
    require(left >= 2, f"{meter.limit} queries for each image do not even pay for the checks of the model. Allow more.")
    is_shorter = "steps" in attack.fixed and search.steps < left
    return attack if is_shorter else replace(attack, passes=left).with_search(steps=search.steps_within(left))


@contextmanager
def keeping_answers(classifier: Classifier, cache: ResultCache) -> Iterator[None]:
    """If the block fails, the model's answers are stored. A seeded search then gets back to where it was for free."""
    if (meter := classifier.meter) is None or cache.key(classifier) is None:
        yield
        return
    table = cache.table("answers", classifier)
    new: dict[str, Record] = {}

    def recall(images: Tensor, ask: Callable[[Tensor], Tensor]) -> Tensor:
        keys = cache.shards.hashes(images)
        rows = [table.get(key) for key in keys]
        if missing := [index for index, row in enumerate(rows) if row is None]:
            for index, answer in zip(missing, ask(images[missing]).reshape(len(missing), -1).tolist(), strict=True):
                rows[index] = new[keys[index]] = {"key": keys[index], "answer": answer}
        return torch.tensor([row["answer"] for row in rows if row is not None])

    meter.memory = recall
    try:
        yield
    except BaseException:
        table.add(list(new.values()))
        raise
    finally:
        meter.memory = None


def book(classifier: Classifier, queries: Tensor, since: int) -> None:
    """Adds to a pool's counts, evenly, the calls since then that its search has not counted."""
    if (meter := classifier.meter) is not None:
        queries += _spread(meter.calls - since - int(queries.sum()), len(queries)).to(queries.device)
        meter.booked += meter.calls - since


def book_the_rest(classifier: Classifier, rows: pd.DataFrame) -> None:
    """When a job has made its last call, shares out those that no search made."""
    if (meter := classifier.meter) is not None and len(rows):
        rows["queries"] += _spread(sum(process_group().gather(meter.calls - meter.booked)), len(rows)).numpy()


def _spread(calls: int, images: int) -> Tensor:
    return calls // images + (torch.arange(images) < calls % images)
