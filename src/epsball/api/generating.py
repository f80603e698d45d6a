"""`generate`."""

from os import PathLike
from pathlib import Path
from typing import Annotated, Any

from epsball.api import options
from epsball.api.declaring import Option, with_checked_options
from epsball.runtime.messages import note


@with_checked_options
def generate(
    labeller: Annotated[options.ModelLike, Option(f"The classifier that labels the images. {options.MODEL_HELP}")],
    count: Annotated[int, Option("How many images to keep.", ge=1)],
    out: Annotated[str | PathLike[str], Option("The folder for the Parquet shards.", written_as=Path)],
    *,
    generator: Annotated[str, Option("An unconditional diffusers model.")] = "google/ddpm-cifar10-32",
    sampler: Annotated[
        str, Option("dpm-solver, ddim, or ddpm as in the paper.", choices=("dpm-solver", "ddim", "ddpm"))
    ] = "dpm-solver",
    steps: Annotated[int | None, Option("Default: 16, 50 or 100, by sampler.", ge=1, le=1000)] = None,
    min_confidence: Annotated[float, Option("Drop images on which the labeller is less sure.", ge=0, lt=1)] = 0.0,
    balance: Annotated[bool, Option("Keep as many images of each class.")] = False,
    seed: options.Seed = 0,
    batch_size: options.BatchSize = None,
    precision: options.Precision = "auto",
    device: options.Device = None,
) -> dict[str, Any]:
    """Fills `out` with `count` labelled images from an unconditional diffusers model, and returns the summary.

    Calling it again carries on, also to a larger `count`. Pass the folder to `train` as `generated`.
    """
    from epsball.api import jobs
    from epsball.evaluation.normalisation import mention_guess
    from epsball.generation import sampling, selection, shards
    from epsball.models.diagnostics import diagnose
    from epsball.models.loading.load import as_model
    from epsball.runtime.devices import pick_device

    folder = Path(out).expanduser()
    with jobs.running("generate", seed=seed, device=device), shards.claimed(folder):
        model = as_model(labeller)
        mention_guess(model)
        place = pick_device(device)
        source = sampling.Generator(generator, sampler, steps, seed, place, precision)
        source.batch_size = batch_size or min(source.batch_size, count)
        classifier = diagnose(model, source(range(1)), place)

        about = source.about | {
            "labeller_hash": model.fingerprint(),
            "labeller_version": model.version,
            "min_confidence": min_confidence,
            "balance": balance,
        }
        stored = shards.GeneratedShards(folder, about, source.settings, classifier.classes, model.class_names)
        selection.check_same_work(stored, source, classifier)
        if stored.kept:
            note(f"{folder} already holds {stored.kept} images of this job.")
        selection.fill(stored, source, classifier, count, min_confidence, balance)
        return stored.summarise(model.name)
