"""Options that several commands share. A command takes a whole group of them as one dataclass."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import epsball as eb
from epsball.data.class_lists import read_class_names
from epsball.runtime.messages import EpsballError

if TYPE_CHECKING:
    from epsball.data.dataset import Dataset
    from epsball.models.model import Model

MODEL = (
    "A timm name, a Hub repository, torchvision:NAME, file.py:function, or a folder from train. "
    "A+B is an ensemble, and A+jpeg, A+bits and A+resize are defended."
)
COLUMN = "A header, or a number from 1. Default: found from what it holds."

ModelName = Annotated[str, Option("--model", help=MODEL)]
Eps = Annotated[
    str | None, Option(help="The budget, in pixels from 0 to 1. Under linf: 8/255, or 16/255 for transfer.")
]
Norm = Annotated[str, Option(help="linf or l2, or l0 for jsma.")]
BatchSize = Annotated[int | None, Option(help="Images per pass. Default: chosen for the model and device.")]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:1, ... Default: CUDA if present.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a different job's result in --out.")]
Json = Annotated[bool, Option("--json", help="Print the summary as JSON.")]


@dataclass
class Data:
    data: Annotated[
        str,
        Argument(help="An image, a folder, a label table, Parquet, NumPy, a Hub data set, cifar10, cifar100 or mnist."),
    ]
    labels: Annotated[
        Path | None, Option(help="A table of images and labels, or 'none'. Default: the one beside the images.")
    ] = None
    image_column: Annotated[str | None, Option(help=f"The table's column of images. {COLUMN}")] = None
    label_column: Annotated[str | None, Option(help=f"The table's column of labels. {COLUMN}")] = None
    split_column: Annotated[str | None, Option(help=f"The table's column of splits. {COLUMN}")] = None
    label_base: Annotated[
        int | None, Option(help="Whether numeric labels count from 0 or 1. Default: found by trying.")
    ] = None
    split: Annotated[
        str | None, Option(help="The split to read. Default: train for training and heads, else test.")
    ] = None
    skip: Annotated[int, Option(help="Leave out the images that this --limit would take.")] = 0
    limit: Annotated[int | None, Option(help="Use at most this many images, in the data's mix of classes.")] = None

    def open(self, training: bool = False) -> "Dataset":
        options = dict(vars(self))
        return eb.dataset(options.pop("data"), **options, training=training)

    def open_test(self, path: str) -> "Dataset":
        """Other data, whose labels are written like these."""
        shared = {name: getattr(self, name) for name in ("label_base", "image_column", "label_column")}
        return eb.dataset(path, **shared)


@dataclass
class Loading:
    weights: Annotated[Path | None, Option(help="A checkpoint to load into the model.")] = None
    mean: Annotated[str | None, Option(help="The model's normalisation, such as 0.485,0.456,0.406.")] = None
    std: Annotated[str | None, Option(help="The model's normalisation, such as 0.229,0.224,0.225.")] = None
    size: Annotated[str | None, Option(help="The model's input size, such as 224 or 128x192.")] = None
    classes: Annotated[Path | None, Option(help="A text file with the model's class names in order, one a line.")] = (
        None
    )

    def load(self, name: str, seed: int, blocks: str = "", pretrained: bool = True) -> "Model":
        import torch

        torch.manual_seed(seed)  # so that a model with random weights is the same in every run and process
        return eb.load(
            name,
            weights=self.weights,
            pretrained=pretrained,
            mean=_numbers(self.mean),
            std=_numbers(self.std),
            size=self.size,
            class_names=None if self.classes is None else read_class_names(self.classes),
            blocks=blocks,
        )


@dataclass
class Running:
    seed: Annotated[int, Option(help="The same seed gives each image the same random draws.")] = 0
    precision: Annotated[str, Option(help="auto, fp32, bf16 or fp16. Verdicts are always fp32.")] = "auto"
    device: Device = None


@dataclass
class Scoring(Running):
    batch_size: BatchSize = None
    out: Annotated[Path | None, Option(help="The folder for the summary, per-image results and report.")] = None
    overwrite: Overwrite = False
    allow_low_accuracy: Annotated[
        bool, Option("--allow-low-accuracy", help="Go on even if clean accuracy is near chance.")
    ] = False


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """The command as typer is to see it, with each dataclass among its parameters spread out into its fields."""
    given = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: one.annotation for name, one in given.items() if dataclasses.is_dataclass(one.annotation)
    }
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @functools.wraps(command)
    def spread(**values: Any) -> None:
        made = {name: group(**{field: values.pop(field) for field in fields[name]}) for name, group in groups.items()}
        command(**made, **values)

    flat = [
        one.replace(kind=one.KEYWORD_ONLY)
        for name, own in given.items()
        for one in fields.get(name, {name: own}).values()
    ]
    vars(spread)["__signature__"] = inspect.Signature(flat)
    spread.__annotations__ = {one.name: one.annotation for one in flat}
    return spread


def _numbers(text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.strip("[]()").replace(",", " ").split()]
    except ValueError:
        raise EpsballError(f"--mean and --std take numbers such as 0.5,0.5,0.5, not {text!r}.") from None
