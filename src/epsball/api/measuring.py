"""`distance` and `compare`."""

import math
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Annotated, Any

import epsball as eb
from epsball.api import options
from epsball.api.declaring import Option, several, with_checked_options
from epsball.runtime.messages import option, require


@with_checked_options
def distance(
    model: options.Model,
    images: Any,
    labels: Any = None,
    *,
    norm: Annotated[str, Option("linf, l2, l1, l0 to count changed values, or pixels to count whole pixels.")] = "linf",
    attack: Annotated[
        "str | eb.Attack | Sequence[str | eb.Attack]",
        Option("A search for the smallest change, such as ddn or fmn. Each image gets the best.", many=True),
    ] = "nearest",
    targets: options.Aim = None,
    queries: options.Queries = None,
    seed: options.Seed = 0,
    batch_size: options.BatchSize = None,
    precision: options.Precision = "auto",
    device: options.Device = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    keep_images: bool = True,
    allow_low_accuracy: options.AllowLowAccuracy = False,
) -> "eb.Distances":
    """Finds the smallest change that makes the model get each image wrong, or with `targets`, answer the target.

    One run gives the accuracy at every budget. `images`, `targets` and `keep_images` are as for `attack`. With `out`,
    every example is kept there without loss.
    """
    import torch

    from epsball.api import jobs
    from epsball.attacks.attack import describe
    from epsball.core.hashing import digest
    from epsball.core.threats import Norm, parse_threat
    from epsball.evaluation.aims import parse_aim
    from epsball.evaluation.distance.job import Distance
    from epsball.evaluation.keeping import EvaluationImages
    from epsball.evaluation.queries import book_the_rest
    from epsball.evaluation.runner import Runner

    with jobs.running(
        "distance",
        seed=seed,
        batch_size=batch_size,
        precision=precision,
        device=device,
        allow_low_accuracy=allow_low_accuracy,
    ) as job:
        threat = parse_threat(1, norm)
        require(isinstance(threat, Norm), f"distance works under linf, l2, l1, l0 and pixels, not {threat.norm}.")
        assert isinstance(threat, Norm)
        attacks = [eb.parse_attack(one) for one in several(attack)]
        require(bool(attacks), f"Give at least one {option('attack')}.")
        for one in attacks:
            advice = "Use nearest, ddn, fmn, pdpgd, sigma-zero, deepfool, fab, cw, cgba or rays."
            require(one.search.minimises_distance, f"{one.name} does not look for the smallest change. {advice}")
        data = eb.dataset(images, labels)
        loaded = jobs.model_for(data, model, device, queries)

        job.write_to(out, overwrite, data, [loaded])
        job.identify(
            models=job.models, norm=threat.norm, attacks=[*map(describe, attacks)], seed=seed, precision=precision
        )
        job.identify(queries=queries)
        runner = Runner.inspecting(loaded, data, job.settings, job.shards)
        work = Distance.prepare(runner, threat, attacks, parse_aim(targets))
        job.begin(data=runner.inputs, aims=digest(work.goal.targets), computation=job.folder and runner.behaviours())

        home = getattr(images, "device", "cpu")
        kept = EvaluationImages(runner.samples, work.goal.labels, home, job.folder, keep_images)
        rows, summary = work.run(kept.add)
        examples = kept.completed()
        pictures = work.examples() if job.folder else []
        book_the_rest(runner.samples.classifier, rows)
        return eb.Distances.of(
            job.finish(summary, rows, pictures, [loaded]),
            rows,
            images=examples,
            distances=torch.tensor(rows.distance.to_numpy(), device=home),
            queries=torch.tensor(rows.queries.to_numpy(), device=home),
            median=summary["median"] if summary["median"] is not None else math.inf if len(rows) else math.nan,
            interval=tuple(math.inf if end is None else end for end in summary["median_interval"]),
        )


@with_checked_options
def compare(
    *folders: str | PathLike[str], out: options.Out = None, overwrite: options.Overwrite = False
) -> "eb.Comparison":
    """Sets each result of `distance`, `evaluate`, `train` or `attack` against the first, image by image.

    They must be of the same images, measured in the same way. If not, the error names the difference.
    """
    from epsball.api import jobs
    from epsball.evaluation.comparison.differences import compared
    from epsball.evaluation.comparison.runs import read_runs
    from epsball.evaluation.comparison.worse import pictures_of_worse

    paths = [Path(folder).expanduser() for folder in folders]
    with jobs.running("compare") as job:
        runs = read_runs(paths)
        job.write_to(out, overwrite, None, [], other_inputs=paths)
        job.record(runs[0].summary["data"], [])
        job.begin(runs=[str(path.resolve()) for path in paths])
        rows, summary = compared(runs)
        examples = pictures_of_worse(runs, summary) if job.folder else []
        return eb.Comparison.of(job.finish(summary, rows, examples), rows)
