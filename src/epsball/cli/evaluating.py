"""The evaluate command."""

import sys
from typing import Annotated

from typer import Exit, Option

import epsball as eb
from epsball.cli import options as o
from epsball.cli.terminal import print_result, say
from epsball.runtime.messages import require


def evaluate(
    data: o.Data,
    model: o.ModelName,
    *,
    eps: Annotated[
        list[str] | None, Option(help="The budget; under linf, 8/255 by default. Give several for a curve.")
    ] = None,
    suite: Annotated[str, Option(help="fast, or autoattack for the standard four attacks.")] = "fast",
    attack: Annotated[list[str] | None, Option(help="One more attack for the worst case; may be repeated.")] = None,
    norm: o.Norm = "linf",
    min_robust_accuracy: Annotated[
        float | None,
        Option(help="Exit with code 1 unless the largest eps shows this much robust accuracy."),
    ] = None,
    loading: o.Loading,
    job: o.Scoring,
    as_json: o.Json = False,
) -> None:
    """Measure robust accuracy with a suite of strong attacks."""
    least = min_robust_accuracy or 0
    require(0 <= least <= 1, f"--min-robust-accuracy is a fraction from 0 to 1. Did you mean {least / 100:g}?")
    images, loaded = data.open(), loading.load(model, job.seed)
    result = eb.evaluate(
        loaded, images, eps=eps or None, norm=norm, suite=suite, attacks=attack or (), keep_images=False, **vars(job)
    )
    print_result(result.summary, job.out, as_json)
    if (measured := result.robust_accuracy or 0) < least:
        say(f"Robust accuracy {measured:.4g} is below the required {least:g}.", sys.stderr)
        raise Exit(1)
    if least and (doubts := result.summary["doubts"]):
        say(f"The required {least:g} has not been shown. {' '.join(doubts)}", sys.stderr)
        raise Exit(1)
