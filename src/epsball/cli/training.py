"""The train and generate commands."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

import epsball as eb
from epsball.cli import options as o
from epsball.cli.terminal import print_result


@dataclass
class Recipe:
    recipe: Annotated[str | None, Option(help="See `epsball list recipes`.")] = None
    eps: Annotated[str | None, Option(help="The budget. Default: 8/255, or the paper's for its regimes.")] = None
    norm: o.Norm = "linf"
    epochs: Annotated[int | None, Option(help="For each phase of the recipe. Default: 10.")] = None
    steps: Annotated[int | None, Option(help="Steps of the recipe's attack, if it takes more than one.")] = None
    batch_size: Annotated[int, Option(help="Images per update.")] = 128
    optimiser: Annotated[str | None, Option(help="muon, adamw or sgd.")] = None
    learning_rate: Annotated[float | None, Option(help="Default: lower if the model is already trained.")] = None
    weight_decay: float | None = None
    averaging: Annotated[float | None, Option(help="The decay of the weights' moving average; 0 for none.")] = None
    label_smoothing: float = 0.0
    augment: Annotated[str, Option(help="auto, none, flip, or crop, which also flips.")] = "auto"
    generated: Annotated[Path | None, Option(help="More labelled images, from `epsball generate`.")] = None
    generated_share: Annotated[float | None, Option(help="Their share of each batch. Default: up to 0.7.")] = None
    source: Annotated[str | None, Option(help="The model that the recipe 'transferred' attacks.")] = None
    validation: Annotated[int | None, Option(help="Images held out to choose the best epoch.")] = None
    test_limit: Annotated[int, Option(help="The most test images to use.")] = 1000


def train(
    data: o.Data,
    model: o.ModelName,
    out: Annotated[Path, Option(help="The folder for the model and its report. It works as --model elsewhere.")],
    *,
    recipe: Recipe,
    test: Annotated[str | None, Option(help="Data for the final figures. Default: the test split.")] = None,
    fresh: Annotated[bool, Option("--fresh", help="Start a named model from random weights.")] = False,
    loading: o.Loading,
    job: o.Running,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Train a robust model. Run the same command again to carry on after an interruption."""
    images, options = data.open(training=True), {key: value for key, value in vars(recipe).items() if value is not None}
    tested = None if test is None else data.open_test(test)
    loaded = loading.load(model, job.seed, pretrained=not fresh)
    result = eb.train(loaded, images, test=tested, out=out, overwrite=overwrite, **options, **vars(job))
    print_result(result.summary, out, as_json)


@dataclass
class Sampling:
    generator: Annotated[str, Option(help="An unconditional diffusers model.")] = "google/ddpm-cifar10-32"
    sampler: Annotated[str, Option(help="dpm-solver, ddim, or ddpm as in the paper.")] = "dpm-solver"
    steps: Annotated[int | None, Option(help="Default: 16, 50 or 100, by sampler.")] = None
    min_confidence: Annotated[float, Option(help="Drop images on which the labeller is less sure.")] = 0.0
    balance: Annotated[bool, Option("--balance", help="Keep as many images of each class.")] = False
    batch_size: o.BatchSize = None


def generate(
    count: Annotated[int, Option(help="How many images to keep.")],
    labeller: Annotated[str, Option(help=f"The classifier that labels them. {o.MODEL}")],
    out: Annotated[Path, Option(help="The folder for the Parquet shards.")],
    *,
    sampling: Sampling,
    loading: o.Loading,
    job: o.Running,
    as_json: o.Json = False,
) -> None:
    """Make training images with a diffusion model. Run the same command again to carry on."""
    print_result(
        eb.generate(loading.load(labeller, job.seed), count, out, **vars(sampling), **vars(job)), None, as_json
    )
