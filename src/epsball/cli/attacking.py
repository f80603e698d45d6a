"""The attack, transfer and fit-heads commands."""

from pathlib import Path
from typing import Annotated

from typer import Option

import epsball as eb
from epsball.cli import options as o
from epsball.cli.terminal import print_result
from epsball.messages import require

ATTACK = "A base and modifiers, such as mim+se+ma. See `epsball list attacks`."

Steps = Annotated[int | None, Option(help="Steps of each attack. Default: the attack's own, 10 for bim and mim.")]
Passes = Annotated[int | None, Option(help="In place of --steps: passes through a model for each image.")]
StepSize = Annotated[str | None, Option(help="Default: 2.5 eps / steps, and at least eps / 8.")]
Aim = Annotated[str | None, Option(help="Make the attack targeted: a class number, least-likely, or table.")]


def attack(
    data: o.Data,
    model: o.ModelName,
    attack: Annotated[str, Option(help=ATTACK)] = "auto",
    eps: o.Eps = None,
    out: o.Out = None,
    norm: o.Norm = "linf",
    steps: Steps = None,
    passes: Passes = None,
    step_size: StepSize = None,
    aim: Aim = None,
    heads: Annotated[Path | None, Option(help="Heads for +tr, from fit-heads.")] = None,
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
    blocks: o.Blocks = "",
    seed: o.Seed = 0,
    batch_size: o.BatchSize = None,
    precision: o.Precision = "auto",
    device: o.Device = None,
    overwrite: o.Overwrite = False,
    allow_low_accuracy: o.AllowLowAccuracy = False,
    as_json: o.Json = False,
) -> None:
    """Make adversarial images for one model."""
    parsed = eb.parse_attack(attack)
    images = eb.dataset(data, labels, label_base=label_base, split=split, skip=skip, limit=limit)
    result = eb.attack(
        o.load_model(model, weights, mean, std, size, classes, blocks),
        images,
        attack=parsed,
        eps=eps,
        norm=norm,
        steps=steps,
        passes=passes,
        step_size=step_size,
        targets=_aim(aim),
        heads=heads,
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


def transfer(
    data: o.Data,
    source: Annotated[list[str], Option(help=f"A model to attack; may be repeated. {o.MODEL}")],
    target: Annotated[list[str], Option(help="A model to score the images on; may be repeated.")],
    attack: Annotated[list[str] | None, Option(help=f"May be repeated; 'paper' means its 24. {ATTACK}")] = None,
    eps: o.Eps = None,
    out: o.Out = None,
    norm: o.Norm = "linf",
    steps: Steps = None,
    passes: Passes = None,
    step_size: StepSize = None,
    aim: Aim = None,
    heads: Annotated[list[Path] | None, Option(help="Heads for +tr, from fit-heads; one file per source.")] = None,
    only_correct: Annotated[
        bool, Option("--only-correct", help="Keep only images that every model gets right.")
    ] = False,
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
    blocks: o.Blocks = "",
    seed: o.Seed = 0,
    batch_size: o.BatchSize = None,
    precision: o.Precision = "auto",
    device: o.Device = None,
    overwrite: o.Overwrite = False,
    allow_low_accuracy: o.AllowLowAccuracy = False,
    as_json: o.Json = False,
) -> None:
    """Attack source models, and measure how often that fools target models.

    --weights, --mean, --std, --size, --classes and --blocks describe the first source.
    """
    names = [name for given in attack or ["auto"] for name in (eb.PAPER_ATTACKS if given == "paper" else [given])]
    attacks = [eb.parse_attack(name) for name in names]
    images = eb.dataset(data, labels, label_base=label_base, split=split, skip=skip, limit=limit)
    first = o.load_model(source[0], weights, mean, std, size, classes, blocks)
    result = eb.transfer(
        [first, *source[1:]],
        [first if name == source[0] and weights is None else name for name in target],
        images,
        attacks=attacks,
        eps=eps,
        norm=norm,
        steps=steps,
        passes=passes,
        step_size=step_size,
        aim=_aim(aim),
        heads=heads,
        only_correct=only_correct,
        seed=seed,
        batch_size=batch_size,
        precision=precision,
        device=device,
        out=out,
        overwrite=overwrite,
        allow_low_accuracy=allow_low_accuracy,
    )
    print_result(result.summary, out, as_json)


def fit_heads(
    data: o.Data,
    model: o.ModelName,
    out: Annotated[Path, Option(help="The file to write, such as heads.safetensors.")],
    to: Annotated[str, Option(help="labels, outputs, or auto: labels if there are 10 images per class.")] = "auto",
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
    blocks: o.Blocks = "",
    seed: o.Seed = 0,
    batch_size: o.BatchSize = None,
    precision: o.Precision = "auto",
    device: o.Device = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace earlier heads at --out.")] = False,
) -> None:
    """Train a head for each block of a model, for +tr. Of several splits, it reads the training one."""
    if out.exists():
        eb.Heads.load(out)  # anything else, such as the model's own weights, is never replaced
        require(overwrite, f"{out} exists. Choose another --out, or give --overwrite.")
    images = eb.dataset(data, labels, label_base=label_base, split=split, skip=skip, limit=limit, training=True)
    loaded = o.load_model(model, weights, mean, std, size, classes, blocks)
    heads = eb.fit_heads(loaded, images, to=to, seed=seed, batch_size=batch_size, precision=precision, device=device)
    heads.save(out)
    print(f"Fitted heads to the {heads.about['fitted_to']} of {heads.about['images']} images: {out}")


def _aim(text: str | None) -> int | str | None:
    return int(text) if text and text.isdecimal() else text
