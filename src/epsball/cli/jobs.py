"""The commands that run one job. All but the demo get the options of their function in `epsball.api` as `**options`."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import epsball as eb
from epsball.api.options import Device, Overwrite
from epsball.cli.options import Blocks, Data, Json, Loading
from epsball.cli.terminal import print_result, say
from epsball.runtime.distributed import process_group
from epsball.runtime.messages import require

_DEMO_SOURCE = "deit_tiny_patch16_224.fb_in1k"
_DEMO_TARGETS = ("resnet18.a1_in1k", "mobilenetv2_100.ra_in1k", _DEMO_SOURCE)
_DEMO_OUT = Path("epsball-demo")
_DEMO_PHOTOS = Path(__file__).parent / "photos"
_DEMO_ATTACKS = ("bim", "mim", "mim+ma", "auto")


def evaluate(
    data: Data,
    loading: Loading,
    min_robust_accuracy: Annotated[
        float | None, Option(help="Exit with code 1 unless the largest eps shows this much robust accuracy.")
    ] = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Measure robust accuracy with a suite of strong attacks."""
    least = min_robust_accuracy or 0
    require(0 <= least <= 1, f"--min-robust-accuracy is a fraction from 0 to 1. Did you mean {least / 100:g}?")
    images = data.open()
    model = loading.load(options.pop("model"), options["seed"])
    result = eb.evaluate(model, images, keep_images=False, **options)
    print_result(result.summary, options.get("out"), as_json)
    if (measured := result.robust_accuracy or 0) < least:
        say(f"Robust accuracy {measured:.4g} is below the required {least:g}.", sys.stderr)
        raise Exit(1)
    if least and (doubts := result.summary["doubts"]):
        say(f"The required {least:g} has not been shown. {' '.join(doubts)}", sys.stderr)
        raise Exit(1)


def distance(data: Data, loading: Loading, as_json: Json = False, **options: Any) -> None:
    """Find the smallest change that fools a model, for each image."""
    options["attack"] = [eb.parse_attack(name) for name in options["attack"]]
    images = data.open()
    model = loading.load(options.pop("model"), options["seed"])
    print_result(eb.distance(model, images, keep_images=False, **options).summary, options.get("out"), as_json)


def compare(
    folders: Annotated[list[Path], Argument(help="Two or more results. Each is set against the first.")],
    as_json: Json = False,
    **options: Any,
) -> None:
    """Compare results on the same images, with paired intervals."""
    print_result(eb.compare(*folders, **options).summary, options.get("out"), as_json)


def attack(data: Data, loading: Loading, blocks: Blocks = "", as_json: Json = False, **options: Any) -> None:
    """Make adversarial images for one model."""
    options["attack"] = eb.parse_attack(options["attack"])  # a mistake in it should not wait for a download
    images = data.open()
    model = loading.load(options.pop("model"), options["seed"], blocks)
    result = eb.attack(model, images, keep_images=False, **options)
    print_result(result.summary, options.get("out"), as_json)


def transfer(data: Data, loading: Loading, blocks: Blocks = "", as_json: Json = False, **options: Any) -> None:
    """Attack source models, and measure how often that fools target models.

    --weights, --mean, --std, --size, --classes, --blocks, --gradients-from and --trust describe the first source.
    """
    from epsball.api.transfer_job import with_paper_attacks

    options["attacks"] = [eb.parse_attack(name) for name in with_paper_attacks(options["attacks"])]
    images = data.open()
    first_name, *other_sources = options.pop("sources")
    first = loading.load(first_name, options["seed"], blocks)
    targets = [first if name == first_name and loading.weights is None else name for name in options.pop("targets")]
    result = eb.transfer([first, *other_sources], targets, images, **options)
    print_result(result.summary, options.get("out"), as_json)


def train(
    data: Data,
    loading: Loading,
    out: Annotated[Path, Option(help="The folder for the model and its report. It works as --model elsewhere.")],
    fresh: Annotated[bool, Option("--fresh", help="Start a named model from random weights.")] = False,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Train a robust model. Run the same command again to carry on after an interruption."""
    images = data.open(training=True)
    for key in options.keys() & {"test", "validation_data"}:
        options[key] = data.open_test(options[key])
    model = loading.load(options.pop("model"), options["seed"], pretrained=not fresh)
    print_result(eb.train(model, images, out=out, **options).summary, out, as_json)


def export(
    model: Annotated[str, Argument(help="A folder from train, or any other model with weights.")],
    loading: Loading,
    **options: Any,
) -> None:
    """Write a model as ONNX, or as weights that its own library loads."""
    if process_group().is_main:
        say(f"Exported, and checked against the model: {eb.export(loading.load(model, seed=0), **options)}")


def generate(loading: Loading, as_json: Json = False, **options: Any) -> None:
    """Make training images with a diffusion model. Run the same command again to carry on."""
    labeller = loading.load(options.pop("labeller"), options["seed"]) if "labeller" in options else None
    print_result(eb.generate(labeller, **options), None, as_json)


def fit_heads(
    data: Data,
    loading: Loading,
    out: Annotated[Path, Option(help="The file to write, such as heads.safetensors.")],
    blocks: Blocks = "",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace earlier heads at --out.")] = False,
    **options: Any,
) -> None:
    """Train a head for each block of a model, for +tr."""
    if not process_group().is_main:  # it is quick, and writes one file
        return
    if out.exists():
        eb.Heads.load(out)  # anything else, such as the model's own weights, is never replaced
        require(overwrite, f"{out} exists. Choose another --out, or give --overwrite.")
    images = data.open(training=True)
    model = loading.load(options.pop("model"), options["seed"], blocks)
    heads = eb.fit_heads(model, images, **options)
    heads.save(out)
    say(f"Fitted heads to the {heads.about['fitted_to']} of {heads.about['images']} images: {out}")


def demo(
    out: Annotated[Path, Option(help="The folder for the report.")] = _DEMO_OUT,
    overwrite: Overwrite = False,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Attack a few bundled photographs on one small model, and see whether that fools two others."""
    overwrite = overwrite or out == _DEMO_OUT  # only the demo's own folder is replaced unasked
    result = eb.transfer(
        _DEMO_SOURCE,
        _DEMO_TARGETS,
        _DEMO_PHOTOS,
        attacks=_DEMO_ATTACKS,
        passes=20,
        device=device,
        out=out,
        overwrite=overwrite,
    )
    print_result(result.summary, out, as_json)
