"""Options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from epsball.files import read_text
from epsball.messages import EpsballError

if TYPE_CHECKING:
    from epsball.models.model import Model

MODEL = (
    "A timm name, a Hub repository, torchvision:NAME, file.py:function, or a folder from train. "
    "A+B is an ensemble, and A+jpeg, A+bits and A+resize are defended."
)

Data = Annotated[
    str, Argument(help="An image, a folder, a label table, Parquet, .npz, a Hub data set, cifar10, cifar100 or mnist.")
]
Labels = Annotated[Path | None, Option(help="A table with an image column and a label column.")]
LabelBase = Annotated[int | None, Option(help="Whether numeric labels count from 0 or 1. Default: found by trying.")]
Split = Annotated[str | None, Option(help="The split to read, such as train. Default: test.")]
Skip = Annotated[int, Option(help="Leave out this many images at the start.")]
Limit = Annotated[int | None, Option(help="Use at most this many images.")]

ModelName = Annotated[str, Option("--model", help=MODEL)]
Weights = Annotated[Path | None, Option(help="A checkpoint to load into the model.")]
Mean = Annotated[str | None, Option(help="The model's normalisation, such as 0.485,0.456,0.406.")]
Std = Annotated[str | None, Option(help="The model's normalisation, such as 0.229,0.224,0.225.")]
Size = Annotated[str | None, Option(help="The model's input size, such as 224 or 128x192.")]
Classes = Annotated[Path | None, Option(help="A text file with the model's class names in order, one a line.")]
Blocks = Annotated[str, Option(help="The blocks of a model of no known family, such as 'layer*', for +ma or +se.")]

Eps = Annotated[
    str | None, Option(help="The budget, in pixels from 0 to 1. Under linf: 8/255, or 16/255 for transfer.")
]
Norm = Annotated[str, Option(help="linf or l2, or l0 for jsma.")]
Seed = Annotated[int, Option(help="The same seed gives each image the same random draws.")]
BatchSize = Annotated[int | None, Option(help="Images per pass. Default: chosen for the model and device.")]
Precision = Annotated[str, Option(help="auto, fp32, bf16 or fp16. Verdicts are always fp32.")]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:1, ... Default: CUDA if present.")]
Out = Annotated[Path | None, Option(help="The folder for the summary, per-image results and report.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a different job's result in --out.")]
AllowLowAccuracy = Annotated[bool, Option("--allow-low-accuracy", help="Go on even if clean accuracy is near chance.")]
Json = Annotated[bool, Option("--json", help="Print the summary as JSON.")]


def load_model(
    name: str,
    weights: Path | None,
    mean: str | None,
    std: str | None,
    size: str | None,
    classes: Path | None,
    blocks: str = "",
    pretrained: bool = True,
    seed: int = 0,
) -> "Model":
    import torch

    from epsball.models.loading import load

    torch.manual_seed(seed)  # so that a model with random weights is the same in every run and process

    lines = None if classes is None else read_text(classes, 2**24, "list of classes").splitlines()
    names = None if lines is None else [line.strip() for line in lines if line.strip()]
    return load(
        name,
        weights=weights,
        pretrained=pretrained,
        mean=_numbers(mean),
        std=_numbers(std),
        size=size,
        class_names=names,
        blocks=blocks,
    )


def _numbers(text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.strip("[]()").replace(",", " ").split()]
    except ValueError:
        raise EpsballError(f"--mean and --std take numbers such as 0.5,0.5,0.5, not {text!r}.") from None
