"""`evaluate`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from epsball.api.jobs import Folder, Result, model_for, running, several
from epsball.attacks.attack import Attack, describe
from epsball.attacks.catalogue import parse_attack
from epsball.core.threats import Amount, parse_threat
from epsball.data.loading import dataset
from epsball.evaluation.robustness.job import Robustness
from epsball.evaluation.settings import Settings
from epsball.models.loading.load import ModelLike
from epsball.runtime.devices import Device


@dataclass(frozen=True)
class Evaluation(Result):
    """With several budgets, everything but `curve` is for the largest."""

    images: Tensor = field(repr=False)
    """[N, C, H, W]: the adversarial example that was found, or else the clean image."""
    robust: Tensor = field(repr=False)
    """[N]: right when clean, and under every attack."""
    clean_accuracy: float | None
    robust_accuracy: float | None
    interval: tuple[float, float]
    """The Wilson 95% interval of the robust accuracy."""
    curve: list[dict[str, Any]] = field(repr=False)
    """For each budget in rising order: `eps`, `robust_accuracy` and `interval`."""
    stages: list[dict[str, Any]] = field(repr=False)
    """What each stage found and cost."""


def evaluate(
    model: ModelLike,
    images: Any,
    labels: Any = None,
    *,
    eps: Amount | Sequence[Amount] | None = None,
    norm: str = "linf",
    suite: str = "fast",
    attacks: str | Attack | Sequence[str | Attack] = (),
    seed: int = 0,
    batch_size: int | None = None,
    precision: str = "auto",
    device: Device = None,
    out: Folder = None,
    overwrite: bool = False,
    keep_images: bool = True,
    allow_low_accuracy: bool = False,
) -> Evaluation:
    """Measures robust accuracy: the share of images that no attack of a suite can make the model get wrong.

    `suite` is "fast", or "autoattack" for the standard four attacks. Several values of `eps` give a curve. The other
    arguments are those of `attack`. Read the result's `warnings` before you trust its figures.
    """
    settings = Settings(seed, batch_size, precision, device, allow_low_accuracy)
    with running("evaluate", settings) as job:
        amounts = [part for one in several(eps) for part in (one.split(",") if isinstance(one, str) else [one])]
        threats = [parse_threat(amount, norm) for amount in amounts]
        extra = [parse_attack(one) for one in several(attacks)]
        data = dataset(images, labels)
        loaded = model_for(data, model, device)
        job.write_to(out, overwrite, data, [loaded])
        whole_suite = [suite, *map(describe, extra)] if extra else suite
        job.identify(models=job.models, threats=repr(threats), suite=whole_suite, seed=seed, precision=precision)
        work = Robustness(
            loaded, data, threats, suite, settings, job.shards, illustrated=out is not None, attacks=extra
        )
        job.begin(data=work.inputs, computation=job.folder and work.behaviours)
        home, classifier = getattr(images, "device", "cpu"), work.samples.classifier
        kept = torch.empty(len(data) * keep_images, *classifier.example.shape[1:], dtype=classifier.dtype, device=home)
        for positions in work.samples.pools(classifier.batch_size) if keep_images else ():
            kept[positions] = work.samples.images(positions).to(home)

        def keep(positions: Tensor, adversarial: Tensor) -> None:
            kept[positions] = adversarial.to(home)

        rows, summary = work.run(keep if keep_images else None)
        result = job.finish(summary, rows, work.examples, [loaded])
        figures = {name: summary[name] for name in ("clean_accuracy", "robust_accuracy", "interval", "curve", "stages")}
        return Evaluation(
            **vars(result), images=kept, robust=torch.tensor(rows.robust.to_numpy(), device=home), **figures
        )
