"""`generate`."""

import json
from contextlib import ExitStack, suppress
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from epsball.api.jobs import running
from epsball.data.decoding import to_picture
from epsball.data.loading import dataset
from epsball.evaluation.normalisation import mention_guess
from epsball.evaluation.settings import Settings
from epsball.generation.sampling import DEFAULT_MODEL, Generator
from epsball.models.diagnostics import diagnose
from epsball.models.loading.load import ModelLike, as_model
from epsball.results.folder import locked
from epsball.runtime.devices import Device, pick_device
from epsball.runtime.distributed import process_group
from epsball.runtime.files import write_atomically
from epsball.runtime.messages import note, require


def generate(
    labeller: ModelLike,
    count: int,
    out: str | PathLike[str],
    *,
    generator: str = DEFAULT_MODEL,
    sampler: str = "dpm-solver",
    steps: int | None = None,
    min_confidence: float = 0.0,
    balance: bool = False,
    seed: int = 0,
    batch_size: int | None = None,
    precision: str = "auto",
    device: Device = None,
) -> dict[str, Any]:
    """Fills `out` with `count` labelled images from an unconditional diffusers model, and returns the summary.

    `sampler` is "dpm-solver", "ddim", or "ddpm" for the paper's 100 steps. Images on which the labeller is less sure
    than `min_confidence` are dropped, and `balance` keeps as many of each class. Calling it again carries on, also
    to a larger `count`. Pass the folder to `train` as `generated`.
    """
    from epsball.generation.selection import check_same_work, fill
    from epsball.generation.shards import FORMAT_VERSION, GeneratedShards

    require(count >= 1, f"--count must be at least 1, not {count}.")
    require(0 <= min_confidence < 1, f"--min-confidence lies in [0, 1), not {min_confidence}.")
    require(batch_size is None or batch_size > 0, f"The batch size must be at least 1, not {batch_size}.")
    folder = Path(out).expanduser()
    require(_is_free_or_ours(folder), f"{folder} holds other files. Choose an empty folder as --out.")
    with running("generate", Settings(seed, device=device)), ExitStack() as stack:
        process_group().on_main(lambda: stack.enter_context(locked(folder)))
        model, place = as_model(labeller), pick_device(device)
        mention_guess(model)
        source = Generator(generator, sampler, steps, seed, place, precision)
        source.batch_size = batch_size or min(source.batch_size, count)
        classifier = diagnose(model, source(range(1)), place)
        about = source.about | {
            "labeller_hash": model.fingerprint(),
            "labeller_version": model.version,
            "min_confidence": min_confidence,
            "balance": balance,
        }
        shards = GeneratedShards(folder, about, source.settings, classifier.classes, model.class_names)
        check_same_work(shards, source, classifier)
        if shards.kept:
            note(f"{folder} already holds {shards.kept} images of this job.")
        fill(shards, source, classifier, count, min_confidence, balance)
        summary = {"format_version": FORMAT_VERSION, "kind": "generate", "images": shards.kept, "drawn": shards.drawn}
        summary |= about | {"labeller": model.name, "class_counts": shards.counts.tolist()}
        process_group().on_main(lambda: _describe(folder, summary))
        return summary


def _is_free_or_ours(folder: Path) -> bool:
    if any(folder.glob("[!.]*.parquet")) or not any(folder.glob("[!.]*")):
        return True  # the shards say whose they are
    with suppress(OSError, ValueError, KeyError, TypeError):
        return bool(json.loads((folder / "summary.json").read_bytes())["kind"] == "generate")
    return False


def _describe(folder: Path, summary: dict[str, Any]) -> None:
    from torchvision.utils import make_grid

    images, labels = dataset(folder, limit=100).tensors()
    assert labels is not None
    to_picture(make_grid(images[torch.argsort(labels, stable=True)], nrow=10)).save(folder / "samples.png")
    write_atomically(folder / "summary.json", json.dumps(summary, indent=1).encode())
