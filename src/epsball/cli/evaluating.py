"""The evaluate command."""

import sys
from typing import Annotated

from typer import Exit, Option

import epsball as eb
from epsball.cli import options as o
from epsball.cli.terminal import print_result
from epsball.messages import require


def evaluate(
    data: o.Data,
    model: o.ModelName,
    eps: Annotated[
        list[str] | None, Option(help="The budget; under linf, 8/255 by default. Give several for a curve.")
    ] = None,
    suite: Annotated[str, Option(help="fast, or autoattack for the standard four attacks.")] = "fast",
    out: o.Out = None,
    norm: o.Norm = "linf",
    min_robust_accuracy: Annotated[
        float | None, Option(help="Exit with code 1 if robust accuracy at the largest eps is below this fraction.")
    ] = None,
    labels: o.Labels = None,
    label_base: o.LabelBase = None,
    split: o.Split = None,
    skip: o.Skip = 0,
    limit: o.Limit = None,
    weights: o.Weights = None,
    mean: o.Mean = None,
    std: o.Std = None,
    size: o.Size = None,
    classes: o.Classes = None,
    seed: o.Seed = 0,
    batch_size: o.BatchSize = None,
    precision: o.Precision = "auto",
    device: o.Device = None,
    overwrite: o.Overwrite = False,
    allow_low_accuracy: o.AllowLowAccuracy = False,
    as_json: o.Json = False,
) -> None:
    """Measure robust accuracy with a suite of strong attacks."""
    least = min_robust_accuracy or 0
    require(0 <= least <= 1, f"--min-robust-accuracy is a fraction from 0 to 1. Did you mean {least / 100:g}?")
    images = eb.dataset(data, labels, label_base=label_base, split=split, skip=skip, limit=limit)
    result = eb.evaluate(
        o.load_model(model, weights, mean, std, size, classes),
        images,
        eps=eps or None,
        norm=norm,
        suite=suite,
        seed=seed,
        batch_size=batch_size,
        precision=precision,
        device=device,
        out=out,
        overwrite=overwrite,
        keep_images=False,
        allow_low_accuracy=allow_low_accuracy,
    )
    print_result(result.summary, out, as_json)
    if (measured := result.robust_accuracy or 0) < least:
        print(f"Robust accuracy {measured:.4g} is below the required {least:g}.", file=sys.stderr)
        raise Exit(1)
