"""The options that describe data and models in text. Python users give them to `dataset` and `load`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import epsball as eb
from epsball.api.options import Subset
from epsball.data.class_lists import read_class_names
from epsball.runtime.messages import EpsballError

COLUMN = "A header, or a number from 1. Default: found from what it holds."

Json = Annotated[bool, Option("--json", help="Print the summary as JSON.")]
Blocks = Annotated[str, Option(help="The blocks of a model of no known family, such as 'layer*', for +ma or +se.")]


@dataclass
class Data(Subset):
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

    def open(self, training: bool = False) -> "eb.Dataset":
        options = dict(vars(self))
        return eb.dataset(options.pop("data"), **options, training=training)

    def open_test(self, path: str) -> "eb.Dataset":
        """Other data, whose labels are written like these."""
        return eb.dataset(
            path, label_base=self.label_base, image_column=self.image_column, label_column=self.label_column
        )


@dataclass
class Loading:
    weights: Annotated[Path | None, Option(help="A checkpoint to load into the model.")] = None
    mean: Annotated[str | None, Option(help="The model's normalisation, such as 0.485,0.456,0.406.")] = None
    std: Annotated[str | None, Option(help="The model's normalisation, such as 0.229,0.224,0.225.")] = None
    size: Annotated[str | None, Option(help="The model's input size, such as 224 or 128x192.")] = None
    classes: Annotated[Path | None, Option(help="A text file of the model's class names, in order, one a line.")] = None
    gradients_from: Annotated[
        list[str] | None,
        Option(help="For a model without gradients: its float form, or a similar model. May be repeated."),
    ] = None
    trust: Annotated[bool, Option("--trust", help="Open a model file even if that could run code in it.")] = False

    def load(self, name: str, seed: int, blocks: str = "", pretrained: bool = True) -> "eb.Model":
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
            gradients_from=self.gradients_from or (),
            trust=self.trust,
        )


def _numbers(text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.strip("[]()").replace(",", " ").split()]
    except ValueError:
        raise EpsballError(f"--mean and --std take numbers such as 0.5,0.5,0.5, not {text!r}.") from None
