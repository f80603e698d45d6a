"""`generate`."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Annotated, Any

from epsball.api import options
from epsball.api.declaring import Option, several, with_checked_options
from epsball.runtime.messages import note, option, require

_LABELLER_HELP = f"The classifier that labels the images. A conditional generator needs none. {options.MODEL_HELP}"
_SAMPLERS = ("dpm-solver", "ddim", "ddpm", "edm", "edm-stochastic")


@with_checked_options
def generate(
    labeller: Annotated[options.ModelLike | None, Option(_LABELLER_HELP, default=None)],
    count: Annotated[int, Option("How many images to keep.", ge=1)],
    out: Annotated[str | PathLike[str], Option("The folder for the Parquet shards.", written_as=Path)],
    *,
    generator: Annotated[
        str, Option("A diffusers model, or file.py:function for an EDM network.")
    ] = "google/ddpm-cifar10-32",
    sampler: Annotated[
        str | None, Option(f"{', '.join(_SAMPLERS)}. Default: dpm-solver, or edm for an EDM model.", choices=_SAMPLERS)
    ] = None,
    steps: Annotated[int | None, Option("Default: 16, 50, 100, 18 or 256, by sampler.", ge=1, le=1000)] = None,
    conditions: Annotated[
        Sequence[int],
        Option(
            "A class of a conditional generator to draw. The first gets label 0. Default: all.",
            many=True,
            flag="condition",
            written_as=int,
        ),
    ] = (),
    guidance: Annotated[float, Option("A DiT's classifier-free guidance; 1 for none.", ge=0)] = 1.0,
    min_confidence: Annotated[float, Option("Drop images on which the labeller is less sure.", ge=0, lt=1)] = 0.0,
    balance: Annotated[bool, Option("Keep as many images of each class.")] = False,
    seed: options.Seed = 0,
    batch_size: options.BatchSize = None,
    precision: options.Precision = "auto",
    device: options.Device = None,
) -> dict[str, Any]:
    """Fills `out` with `count` labelled images from a diffusion model, and returns the summary.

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
        model = None if labeller is None else as_model(labeller)
        require(model is not None or not min_confidence, f"{option('min_confidence')} needs {option('labeller')}.")
        place = pick_device(device)
        source = sampling.Generator(generator, sampler, steps, seed, place, precision, several(conditions), guidance)
        source.batch_size = batch_size or min(source.batch_size, count)
        classifier = None
        if model is not None:
            mention_guess(model)
            classifier = diagnose(model, source(range(1)), place)

        about = source.about | {
            "labeller_hash": model and model.fingerprint(),
            "labeller_version": model and model.version,
            "min_confidence": min_confidence,
            "balance": balance,
        }
        classes = selection.count_classes(source, classifier)
        names = source.class_names if model is None else model.class_names
        stored = shards.GeneratedShards(folder, about, source.settings, source.sampler_settings, classes, names)
        selection.check_same_work(stored, source, classifier)
        if stored.kept:
            note(f"{folder} already holds {stored.kept} images of this job.")
        selection.fill(stored, source, classifier, count, min_confidence, balance)
        return stored.summarise(None if model is None else model.name)
