"""`train`."""

from os import PathLike
from pathlib import Path
from typing import Annotated, Any

import epsball as eb
from epsball.api import options
from epsball.api.declaring import Option, with_checked_options


@with_checked_options
def train(
    model: options.Model,
    images: Any,
    labels: Any = None,
    recipe: Annotated[str, Option("See `epsball list recipes`. Default: chosen for the model and data.")] = "auto",
    *,
    eps: Annotated[float | str | None, Option("The budget. Default: 8/255, or the paper's for its regimes.")] = None,
    norm: options.Norm = "linf",
    epochs: Annotated[
        int | None, Option("For each phase of the recipe. Default: 10, or more if they are short.", ge=1)
    ] = None,
    steps: Annotated[int | None, Option("Steps of the recipe's attack, if it takes more than one.", ge=1)] = None,
    batch_size: Annotated[int | None, Option("Images per update. Default: 16 to 128, by their number.", ge=2)] = None,
    optimiser: Annotated[str | None, Option("muon, adamw or sgd.", choices=("muon", "adamw", "sgd"))] = None,
    learning_rate: Annotated[float | None, Option("Default: by the model, the data and eps.", gt=0)] = None,
    weight_decay: Annotated[float | None, Option("Default: 0.05, or 0.0005 with sgd.", ge=0)] = None,
    averaging: Annotated[
        float | None, Option("The decay of the weights' moving average; 0 for none.", ge=0, lt=1)
    ] = None,
    label_smoothing: Annotated[float, Option("The share of each label spread over all classes.", ge=0, lt=1)] = 0.0,
    augment: Annotated[
        str, Option("auto, none, flip, or crop, which also flips.", choices=("auto", "none", "flip", "crop"))
    ] = "auto",
    balance: Annotated[
        str | None,
        Option("classes, the default, protects rare and hard ones; or none.", choices=("classes", "none")),
    ] = None,
    generated: Annotated[
        "eb.Dataset | str | PathLike[str] | None",
        Option("More labelled images, from `epsball generate`.", written_as=Path),
    ] = None,
    generated_share: Annotated[
        float | None, Option("Their share of each batch. Default: up to 0.7.", ge=0, lt=1)
    ] = None,
    source: Annotated[options.ModelLike | None, Option("The model that the recipe 'transferred' attacks.")] = None,
    validation: Annotated[int | None, Option("Training images held out to choose the best epoch.", ge=1)] = None,
    validation_data: Annotated[
        "eb.Dataset | str | PathLike[str] | None", Option("Other images to choose it with, so that none is held out.")
    ] = None,
    max_clean_drop: Annotated[
        float | None,
        Option("Keep the most robust weights that lose at most this much clean accuracy, such as 0.03.", ge=0, lt=1),
    ] = None,
    test: Annotated[
        "eb.Dataset | str | PathLike[str] | None",
        Option("Data for the final figures. Default: the test split, or else the held-out images."),
    ] = None,
    test_limit: Annotated[int, Option("The most test images to use.", ge=1)] = 1000,
    seed: options.Seed = 0,
    precision: options.Precision = "auto",
    device: options.Device = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
) -> "eb.Training":
    """Trains a robust copy of a model, and measures how robust it is.

    With `out`, the folder loads as a model, and the same call carries on after an interruption.
    """
    from epsball.api import jobs
    from epsball.training import checkpoints, scoring
    from epsball.training import job as stages
    from epsball.training.plan import Choices, parse_phases

    choices = Choices(
        recipe=recipe,
        eps=eps,
        norm=norm,
        epochs=epochs,
        steps=steps,
        batch_size=batch_size,
        optimiser=optimiser,
        learning_rate=learning_rate,
        weight_decay=weight_decay,
        averaging=averaging,
        label_smoothing=label_smoothing,
        augment=augment,
        balance=balance,
        generated_share=generated_share,
        max_clean_drop=max_clean_drop,
        seed=seed,
    )
    stages.require_inputs(parse_phases(choices), generated=generated, generated_share=generated_share, source=source)
    with jobs.running("train", seed=seed, precision=precision, device=device, allow_low_accuracy=True) as job:
        inputs = stages.load(
            model,
            images,
            labels,
            generated=generated,
            test=test,
            source=source,
            validation=validation,
            validation_data=validation_data,
            device=device,
        )
        plan = stages.plan_for(choices, inputs, None if out is None or overwrite else Path(out).expanduser())
        trainer = stages.prepare(inputs, plan, test_limit, precision)

        sources = [] if inputs.source is None else [inputs.source]
        folder = job.write_to(
            out,
            overwrite,
            inputs.data,
            [inputs.adapted.model, *sources],
            other_inputs=[one for one in (inputs.test, inputs.validation, inputs.generated) if one is not None],
            lasting=checkpoints.FILES,
        )
        if folder is not None:
            job.begin(**stages.identity(inputs, trainer), precision=precision)
            checkpoints.resume(trainer, folder)
        trainer.run(after_epoch=lambda: checkpoints.save(trainer, folder))

        rows, summary, examples = scoring.measure(trainer, job.settings, job.shards, illustrated=out is not None)
        best = trainer.model_with("best")
        job.record(inputs.data.path, [best, *sources])
        summary["recipe"] = plan.judged_phase.name if recipe == "auto" else recipe
        return eb.Training.of(job.finish(summary, rows, examples, [best]), rows, model=best)
