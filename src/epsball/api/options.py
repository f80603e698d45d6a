"""The options that several jobs share. One that only one job has is declared in that job's signature."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import epsball as eb
from epsball.api.declaring import Option

if TYPE_CHECKING:
    import torch

ModelLike = str | PathLike[str] | Callable[[Any], Any]
"""What `load` takes."""

MODEL_HELP = (
    "A timm name, a Hub repository, torchvision:NAME, robustbench:NAME, file.py:function, a folder from train, or an "
    "ONNX, .pt2 or TorchScript file. "
    "A+B is an ensemble, and A+jpeg, A+bits and A+resize are defended."
)
ATTACK_HELP = "A base and modifiers, such as mim+se+ma. See `epsball list attacks`."

Model = Annotated[ModelLike, Option(MODEL_HELP)]

Eps = Annotated[
    float | str | None, Option("The budget, in pixels from 0 to 1. Under linf: 8/255, or 16/255 for transfer.")
]
_NORMS = "linf, l2, l1, l0, pixels, or file.py:Name for a threat of your own."
Norm = Annotated["str | type[eb.Threat]", Option(_NORMS)]
ModelsNorm = Annotated["str | type[eb.Threat] | None", Option(f"{_NORMS} Default: linf, or a benchmark model's own.")]
Queries = Annotated[
    int | None, Option("Treat the model as a black box, and call it at most this often for each image.", ge=1)
]
Steps = Annotated[int | None, Option("Steps of each attack. Default: its own, 10 for bim and mim.", ge=1)]
Passes = Annotated[int | None, Option("In place of steps: passes through a model for each image.", ge=1)]
StepSize = Annotated[float | str | None, Option("Default: 2.5 eps / steps, and at least eps / 8.")]
Aim = Annotated[
    Any,
    Option(
        "Make the attack targeted: a class number, least-likely, or table for the data's own target column.",
        flag="aim",
        key="aim",
    ),
]
FittedHeads = Annotated[
    "eb.Heads | str | PathLike[str] | Sequence[eb.Heads | str | PathLike[str]] | None",
    Option("Heads for +tr, from fit-heads; one file per source.", many=True, written_as=Path),
]

Seed = Annotated[int, Option("The same seed gives each image the same random draws.")]
BatchSize = Annotated[int | None, Option("Images per pass. Default: chosen for the model and device.", ge=1)]
Precision = Annotated[
    str, Option("auto, fp32, bf16 or fp16. Verdicts are always fp32.", choices=("auto", "fp32", "bf16", "fp16"))
]
Device = Annotated["str | torch.device | None", Option("cpu, cuda, cuda:1, ... Default: CUDA if present.")]
Out = Annotated[
    str | PathLike[str] | None, Option("The folder for the summary, per-image results and report.", written_as=Path)
]
Overwrite = Annotated[bool, Option("Replace a different job's result in the output folder.")]
AllowLowAccuracy = Annotated[bool, Option("Go on even if clean accuracy is near chance.")]


@dataclass(kw_only=True)
class Subset:
    """Which images of the data a command or a study's step uses. Python gives these to `dataset`."""

    split: Annotated[str | None, Option("The split to read. Default: train for training and heads, else test.")] = None
    skip: Annotated[int, Option("Leave out the images that this limit would take.", ge=0)] = 0
    limit: Annotated[int | None, Option("Use at most this many images, in the data's mix of classes.", ge=1)] = None
