"""The attack, transfer and fit-heads commands."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import epsball as eb
from epsball.cli import options as o
from epsball.cli.terminal import print_result, say
from epsball.runtime.distributed import process_group
from epsball.runtime.messages import require

ATTACK = "A base and modifiers, such as mim+se+ma. See `epsball list attacks`."

Aim = Annotated[str | None, Option(help="Make the attack targeted: a class number, least-likely, or table.")]
Blocks = Annotated[str, Option(help="The blocks of a model of no known family, such as 'layer*', for +ma or +se.")]


@dataclass
class Budget:
    eps: o.Eps = None
    norm: o.Norm = "linf"
    steps: Annotated[int | None, Option(help="Steps of each attack. Default: its own, 10 for bim and mim.")] = None
    passes: Annotated[int | None, Option(help="In place of --steps: passes through a model for each image.")] = None
    step_size: Annotated[str | None, Option(help="Default: 2.5 eps / steps, and at least eps / 8.")] = None


def attack(
    data: o.Data,
    model: o.ModelName,
    *,
    attack: Annotated[str, Option(help=ATTACK)] = "auto",
    budget: Budget,
    aim: Aim = None,
    heads: Annotated[Path | None, Option(help="Heads for +tr, from fit-heads.")] = None,
    blocks: Blocks = "",
    loading: o.Loading,
    job: o.Scoring,
    as_json: o.Json = False,
) -> None:
    """Make adversarial images for one model."""
    parsed, images = eb.parse_attack(attack), data.open()
    loaded, options = loading.load(model, job.seed, blocks), vars(budget) | vars(job)
    result = eb.attack(loaded, images, attack=parsed, targets=_aim(aim), heads=heads, keep_images=False, **options)
    print_result(result.summary, job.out, as_json)


def transfer(
    data: o.Data,
    source: Annotated[list[str], Option(help=f"A model to attack; may be repeated. {o.MODEL}")],
    target: Annotated[list[str], Option(help="A model to score the images on; may be repeated.")],
    *,
    attack: Annotated[list[str] | None, Option(help=f"May be repeated; 'paper' means its 24. {ATTACK}")] = None,
    budget: Budget,
    aim: Aim = None,
    heads: Annotated[list[Path] | None, Option(help="Heads for +tr, from fit-heads; one file per source.")] = None,
    only_correct: Annotated[
        bool, Option("--only-correct", help="Keep only images that every model gets right.")
    ] = False,
    blocks: Blocks = "",
    loading: o.Loading,
    job: o.Scoring,
    as_json: o.Json = False,
) -> None:
    """Attack source models, and measure how often that fools target models.

    --weights, --mean, --std, --size, --classes and --blocks describe the first source.
    """
    names = [name for given in attack or ["auto"] for name in (eb.PAPER_ATTACKS if given == "paper" else [given])]
    attacks, images = [eb.parse_attack(name) for name in names], data.open()
    first = loading.load(source[0], job.seed, blocks)
    targets = [first if name == source[0] and loading.weights is None else name for name in target]
    options: dict[str, Any] = (
        {"aim": _aim(aim), "heads": heads, "only_correct": only_correct} | vars(budget) | vars(job)
    )
    print_result(
        eb.transfer([first, *source[1:]], targets, images, attacks=attacks, **options).summary, job.out, as_json
    )


def fit_heads(
    data: o.Data,
    model: o.ModelName,
    out: Annotated[Path, Option(help="The file to write, such as heads.safetensors.")],
    *,
    to: Annotated[str, Option(help="labels, outputs, or auto: labels if there are 10 images per class.")] = "auto",
    blocks: Blocks = "",
    loading: o.Loading,
    job: o.Running,
    batch_size: o.BatchSize = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace earlier heads at --out.")] = False,
) -> None:
    """Train a head for each block of a model, for +tr."""
    if not process_group().is_main:  # it is quick, and writes one file
        return
    if out.exists():
        eb.Heads.load(out)  # anything else, such as the model's own weights, is never replaced
        require(overwrite, f"{out} exists. Choose another --out, or give --overwrite.")
    images = data.open(training=True)
    heads = eb.fit_heads(loading.load(model, job.seed, blocks), images, to=to, batch_size=batch_size, **vars(job))
    heads.save(out)
    say(f"Fitted heads to the {heads.about['fitted_to']} of {heads.about['images']} images: {out}")


def _aim(text: str | None) -> int | str | None:
    return int(text) if text and text.isdecimal() else text
