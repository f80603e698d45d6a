"""`attack` and `transfer`. An attack is a transfer from a model to itself, which keeps its images."""

from collections.abc import Sequence
from typing import Annotated, Any

import epsball as eb
from epsball.api import options
from epsball.api.declaring import Option, several, with_checked_options


@with_checked_options
def attack(
    model: options.Model,
    images: Any,
    labels: Any = None,
    attack: Annotated["str | eb.Attack", Option(options.ATTACK_HELP)] = "auto",
    *,
    eps: options.Eps = None,
    norm: options.ModelsNorm = None,
    steps: options.Steps = None,
    passes: options.Passes = None,
    queries: options.Queries = None,
    step_size: options.StepSize = None,
    targets: options.Aim = None,
    heads: options.FittedHeads = None,
    seed: options.Seed = 0,
    batch_size: options.BatchSize = None,
    precision: options.Precision = "auto",
    device: options.Device = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    keep_images: bool = True,
    allow_low_accuracy: options.AllowLowAccuracy = False,
) -> "eb.AttackResult":
    """Makes an adversarial version of each image for one model.

    `images` is a tensor (uint8, or floats in [0, 1]), a path, or an `epsball.dataset`. Without labels, the model's
    clean predictions serve. `targets` may also be one class per image.

    With `out`, the images, tables and report are written there. Images that come from files or go to files are
    rounded to 8 bits. With `keep_images=False`, memory does not grow with their number.
    """
    from epsball.api import jobs, transfer_job
    from epsball.core.threats import parse_threat

    with jobs.running(
        "attack",
        seed=seed,
        batch_size=batch_size,
        precision=precision,
        device=device,
        allow_low_accuracy=allow_low_accuracy,
    ) as job:
        attacks = transfer_job.parse_attacks([attack], steps=steps, passes=passes, step_size=step_size)
        data = eb.dataset(images, labels)
        models = [jobs.model_for(data, model, device, queries)]
        threat = parse_threat(*jobs.threat_defaults(models[0], eps, norm))
        work = transfer_job.begin(
            job,
            data,
            out,
            overwrite,
            sources=models,
            targets=models,
            attacks=attacks,
            threat=threat,
            aim=targets,
            heads=heads,
            white_box=True,
            quantize=out is not None or data.path is not None,
        )
        return transfer_job.run_attack(job, work, data, models, keep_images)


@with_checked_options
def transfer(
    sources: Annotated[
        options.ModelLike | Sequence[options.ModelLike],
        Option(f"The models to attack. {options.MODEL_HELP}", many=True, flag="source"),
    ],
    targets: Annotated[
        options.ModelLike | Sequence[options.ModelLike],
        Option("The models to score the images on.", many=True, flag="target"),
    ],
    images: Any,
    labels: Any = None,
    attacks: Annotated[
        "str | eb.Attack | Sequence[str | eb.Attack]",
        Option(f"{options.ATTACK_HELP} 'paper' means its 24.", many=True, flag="attack"),
    ] = "auto",
    *,
    eps: options.Eps = None,
    norm: options.Norm = "linf",
    steps: options.Steps = None,
    passes: options.Passes = None,
    step_size: options.StepSize = None,
    aim: options.Aim = None,
    heads: options.FittedHeads = None,
    only_correct: Annotated[bool, Option("Keep only images that every model gets right.")] = False,
    seed: options.Seed = 0,
    batch_size: options.BatchSize = None,
    precision: options.Precision = "auto",
    device: options.Device = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    allow_low_accuracy: options.AllowLowAccuracy = False,
) -> "eb.Result":
    """Runs every attack on every source model, and scores the images on every target model.

    `images` is as for `attack`, and `aim` may also be one class per image. The result's `cells` hold the rates.
    """
    from epsball.api import jobs, transfer_job
    from epsball.core.threats import parse_threat

    with jobs.running(
        "transfer",
        seed=seed,
        batch_size=batch_size,
        precision=precision,
        device=device,
        allow_low_accuracy=allow_low_accuracy,
    ) as job:
        threat = parse_threat(eps, norm, linf_default=16 / 255)
        named = transfer_job.with_paper_attacks(several(attacks))
        parsed = transfer_job.parse_attacks(named, steps=steps, passes=passes, step_size=step_size)
        data = eb.dataset(images, labels)
        source_models, target_models = transfer_job.load_models(several(sources), several(targets), data, device)
        work = transfer_job.begin(
            job,
            data,
            out,
            overwrite,
            sources=source_models,
            targets=target_models,
            attacks=parsed,
            threat=threat,
            aim=aim,
            heads=heads,
            only_correct=only_correct,
            quantize=data.path is not None,
        )
        rows, summary = work.run()
        return eb.Result.of(job.finish(summary, rows, work.examples, [*source_models, *target_models]), rows)
