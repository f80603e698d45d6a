"""`evaluate`."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

import epsball as eb
from epsball.api import options
from epsball.api.declaring import Option, several, with_checked_options


@with_checked_options
def evaluate(
    model: options.Model,
    images: Any,
    labels: Any = None,
    *,
    eps: Annotated[
        float | str | Sequence[float | str] | None,
        Option("The budget; under linf, 8/255 by default. Several give a curve.", many=True),
    ] = None,
    norm: options.ModelsNorm = None,
    suite: Annotated[
        str,
        Option(
            "fast, thorough for the lowest figure, or autoattack for the standard four attacks.",
            choices=("fast", "thorough", "autoattack"),
        ),
    ] = "fast",
    attacks: Annotated[
        "str | eb.Attack | Callable[..., Any] | Sequence[str | eb.Attack | Callable[..., Any]]",
        Option(f"Attacks that join the suite's worst case. {options.ATTACK_HELP}", many=True, flag="attack"),
    ] = (),
    queries: options.Queries = None,
    seed: options.Seed = 0,
    batch_size: options.BatchSize = None,
    precision: options.Precision = "auto",
    device: options.Device = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    keep_images: bool = True,
    allow_low_accuracy: options.AllowLowAccuracy = False,
) -> "eb.Evaluation":
    """Measures robust accuracy: the share of images that no attack of a suite can make the model get wrong.

    `attacks` may also be functions `(model, images, labels, eps) -> images`. `images` and `keep_images` are as for
    `attack`. With `out`, every example is kept there without loss. Read the result's `warnings` before you trust its
    figures.
    """
    import torch

    from epsball.api import jobs
    from epsball.attacks.attack import describe
    from epsball.core.threats import parse_threat
    from epsball.evaluation.keeping import EvaluationImages
    from epsball.evaluation.robustness.job import Robustness

    with jobs.running(
        "evaluate",
        seed=seed,
        batch_size=batch_size,
        precision=precision,
        device=device,
        allow_low_accuracy=allow_low_accuracy,
    ) as job:
        extra = [eb.parse_attack(one) for one in several(attacks)]
        data = eb.dataset(images, labels)
        loaded = jobs.model_for(data, model, device, queries)
        eps, norm = jobs.threat_defaults(loaded, eps, norm)
        threats = [parse_threat(budget, norm) for given in several(eps) for budget in _split_at_commas(given)]

        job.write_to(out, overwrite, data, [loaded])
        # Under a key of their own, the attacks would not tell this job from one whose folder lacks that key.
        whole_suite = [suite, *map(describe, extra)] if extra else suite
        job.identify(models=job.models, threats=repr(threats), suite=whole_suite, seed=seed, precision=precision)
        job.identify(queries=queries)
        work = Robustness.prepare(
            loaded, data, threats, suite, job.settings, job.shards, illustrated=out is not None, attacks=extra
        )
        job.begin(data=work.runner.inputs, computation=job.folder and work.runner.behaviours())

        kept = EvaluationImages(work.samples, work.labels, getattr(images, "device", "cpu"), job.folder, keep_images)
        rows, summary = work.run(kept.add if keep_images or job.folder else None)
        examples = kept.completed()
        return eb.Evaluation.of(
            job.finish(summary, rows, work.examples, [loaded]),
            rows,
            images=examples,
            robust=torch.tensor(rows.robust.to_numpy(), device=examples.device),
        )


def _split_at_commas(eps: float | str | None) -> Sequence[float | str | None]:
    return eps.split(",") if isinstance(eps, str) else [eps]
