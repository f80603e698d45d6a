"""`export`."""

import tempfile
from os import PathLike
from pathlib import Path
from typing import Annotated

from epsball.api import options
from epsball.api.declaring import Option, with_checked_options
from epsball.runtime.messages import option, require, some_of

_TOLERANCE = 1e-3
_CHECKED_IMAGES = 5


@with_checked_options
def export(
    model: options.Model,
    out: Annotated[
        str | PathLike[str], Option("A .onnx file, or else a folder for the model's own library.", written_as=Path)
    ],
    *,
    overwrite: Annotated[bool, Option("Replace files of the same names.")] = False,
) -> Path:
    """Writes a model, with its preprocessing and classes, in a form that needs no epsball.

    What was written is loaded again, and is kept only if its outputs agree with the model's.
    """
    import torch

    from epsball.models.exporting.to_library import write_folder
    from epsball.models.exporting.to_onnx import write_onnx
    from epsball.models.loading.load import as_model, load
    from epsball.models.scores import agree
    from epsball.runtime.files import CARD
    from epsball.runtime.isolation import isolated
    from epsball.training.adapting import private_copy

    path = Path(out).expanduser()
    is_onnx = path.suffix.lower() == ".onnx"
    require(is_onnx or path.suffix not in (".pt", ".pth", ".pt2", ".safetensors"), "Give a .onnx file or a folder.")
    require(not (path / CARD).exists(), f"{path} holds a trained model. Choose another {option('out')}.")
    require(
        not (path.is_dir() if is_onnx else path.is_file()), f"{path} is in the way. Choose another {option('out')}."
    )
    source = private_copy(as_model(model), "export").cpu().float().eval()
    require(not source.defences, f"A defence cannot be exported. Export {source.name} without it.")
    require(is_onnx or not source.members, "Export an ensemble to a .onnx file.")
    framing = source.preprocessing
    require(framing.size is not None, f"{source.name} does not say what size it takes. Give {option('size')}.")
    assert framing.size is not None

    path.parent.mkdir(parents=True, exist_ok=True)
    with isolated(0, torch.device("cpu")), torch.no_grad(), tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        images = torch.rand(_CHECKED_IMAGES, framing.channels or 3, *framing.size)
        expected = source(images)
        written = Path(scratch, "model.onnx" if is_onnx else "model")
        if is_onnx:
            write_onnx(source, images[:2], written)
            again = load(written)
        else:
            again = write_folder(source, expected.shape[1], written)
        require(
            agree(again(images), expected, _TOLERANCE),
            f"The exported model gives other outputs than {source.name}, so nothing was written.",
        )
        moves = {written: path} if is_onnx else {file: path / file.name for file in written.iterdir()}
        taken = [str(place) for place in moves.values() if place.exists()]
        require(overwrite or not taken, f"{some_of(taken)} exists. Give {option('overwrite', True)} to replace it.")
        for file, place in moves.items():
            place.parent.mkdir(exist_ok=True)
            file.replace(place)
    return path
