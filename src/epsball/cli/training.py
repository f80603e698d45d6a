"""The train and generate commands."""

from pathlib import Path
from typing import Annotated

from typer import Option

import epsball as eb
from epsball.cli import options as o
from epsball.cli.terminal import print_result


def train(
    data: o.Data,
    model: o.ModelName,
    out: Annotated[Path, Option(help="The folder for the model and its report. It works as --model elsewhere.")],
    recipe: Annotated[str | None, Option(help="See `epsball list recipes`.")] = None,
    eps: Annotated[str | None, Option(help="The budget. Default: 8/255, or the paper's for its regimes.")] = None,
    norm: o.Norm = "linf",
    epochs: Annotated[int | None, Option(help="For each phase of the recipe. Default: 10.")] = None,
    steps: Annotated[int | None, Option(help="Steps of the recipe's attack, if it takes more than one.")] = None,
    batch_size: Annotated[int, Option(help="Images per update.")] = 128,
    optimiser: Annotated[str | None, Option(help="muon, adamw or sgd.")] = None,
    learning_rate: Annotated[float | None, Option(help="Default: lower if the model is already trained.")] = None,
    weight_decay: float | None = None,
    averaging: Annotated[float | None, Option(help="The decay of the weights' moving average; 0 for none.")] = None,
    label_smoothing: float = 0.0,
    augment: Annotated[str, Option(help="auto, none, flip, or crop, which also flips.")] = "auto",
    generated: Annotated[Path | None, Option(help="More labelled images, from `epsball generate`.")] = None,
    generated_share: Annotated[float | None, Option(help="Their share of each batch. Default: up to 0.7.")] = None,
    source: Annotated[str | None, Option(help="The model that the recipe 'transferred' attacks.")] = None,
    validation: Annotated[int | None, Option(help="Images held out to choose the best epoch.")] = None,
    test: Annotated[Path | None, Option(help="Data for the final figures. Default: the test split.")] = None,
    test_limit: Annotated[int, Option(help="The most test images to use.")] = 1000,
    labels: o.Labels = None,
    label_base: o.LabelBase = None,
    split: Annotated[str | None, Option(help="The split to train on. Default: train.")] = None,
    skip: o.Skip = 0,
    limit: o.Limit = None,
    fresh: Annotated[bool, Option("--fresh", help="Start a named model from random weights.")] = False,
    weights: o.Weights = None,
    mean: o.Mean = None,
    std: o.Std = None,
    size: o.Size = None,
    classes: o.Classes = None,
    seed: o.Seed = 0,
    precision: o.Precision = "auto",
    device: o.Device = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Train a robust model. Run the same command again to carry on after an interruption."""
    from epsball.training.recipes import DEFAULT

    images = eb.dataset(data, labels, label_base=label_base, split=split, skip=skip, limit=limit, training=True)
    result = eb.train(
        o.load_model(model, weights, mean, std, size, classes, pretrained=not fresh, seed=seed),
        images,
        recipe=recipe or DEFAULT,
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
        generated=generated,
        generated_share=generated_share,
        source=source,
        validation=validation,
        test=None if test is None else eb.dataset(test, label_base=label_base),
        test_limit=test_limit,
        seed=seed,
        precision=precision,
        device=device,
        out=out,
        overwrite=overwrite,
    )
    print_result(result.summary, out, as_json)


def generate(
    count: Annotated[int, Option(help="How many images to keep.")],
    labeller: Annotated[str, Option(help=f"The classifier that labels them. {o.MODEL}")],
    out: Annotated[Path, Option(help="The folder for the Parquet shards.")],
    generator: Annotated[str, Option(help="An unconditional diffusers model.")] = "google/ddpm-cifar10-32",
    sampler: Annotated[str, Option(help="dpm-solver, ddim, or ddpm as in the paper.")] = "dpm-solver",
    steps: Annotated[int | None, Option(help="Default: 16, 50 or 100, by sampler.")] = None,
    min_confidence: Annotated[float, Option(help="Drop images on which the labeller is less sure.")] = 0.0,
    balance: Annotated[bool, Option("--balance", help="Keep as many images of each class.")] = False,
    weights: o.Weights = None,
    mean: o.Mean = None,
    std: o.Std = None,
    size: o.Size = None,
    classes: o.Classes = None,
    seed: o.Seed = 0,
    batch_size: o.BatchSize = None,
    precision: o.Precision = "auto",
    device: o.Device = None,
    as_json: o.Json = False,
) -> None:
    """Make training images with a diffusion model. Run the same command again to carry on."""
    summary = eb.generate(
        o.load_model(labeller, weights, mean, std, size, classes),
        count,
        out,
        generator=generator,
        sampler=sampler,
        steps=steps,
        min_confidence=min_confidence,
        balance=balance,
        seed=seed,
        batch_size=batch_size,
        precision=precision,
        device=device,
    )
    print_result(summary, None, as_json)
