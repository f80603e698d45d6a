"""A folder that the model's own library loads: timm's layout, that of transformers, or else plain weights."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from epsball.core.preprocessing import Preprocessing
from epsball.models.loading import trained
from epsball.models.loading.checkpoints import read_weights
from epsball.models.loading.load import load
from epsball.models.model import Model
from epsball.runtime.messages import note, require

WEIGHTS = "model.safetensors"


def write_folder(model: Model, classes: int, folder: Path) -> Model:
    """Returns the model as it loads from there. `model` is changed on the way, so give it a copy."""
    network: Any = model.module
    library = type(network).__module__.partition(".")[0]
    require(
        not str(model.origin).startswith("cifar-"),
        f"Only epsball can build the architecture of {model.name}. Export it to a .onnx file.",
    )
    folder.mkdir()
    if library not in ("timm", "transformers"):
        trained.write_weights(folder / WEIGHTS, network.state_dict())
        about = {"format_version": trained.FORMAT_VERSION, **model.describe_input(), "class_names": model.class_names}
        (folder / "preprocessing.json").write_text(json.dumps(about, indent=1))
        network.load_state_dict(read_weights(folder / WEIGHTS))
        return model
    require(not model.bgr, f"{model.name} takes its channels in reverse order. Export it to a .onnx file.")
    write = _for_timm if library == "timm" else _for_transformers
    write(model, _framing(model), classes, folder)
    return load(folder)


def _framing(model: Model) -> Preprocessing:
    """A library frames a picture in one step, where a model that was trained on small ones enlarges them itself."""
    if model.size in (None, model.preprocessing.size):
        return model.preprocessing
    note(
        f"{model.name} enlarges its images to {model.size}, and so will the library. Its robustness was measured for "
        "changes to the small images, and says nothing of changes to the enlarged ones."
    )
    return replace(model.preprocessing, size=model.size, interpolation="bilinear")


def _statistics(model: Model, channels: int) -> list[list[float]]:
    given = ((model.mean, 0.0), (model.std, 1.0))
    return [[plain] * channels if one is None else one.flatten().expand(channels).tolist() for one, plain in given]


def _crop_fraction(framing: Preprocessing) -> float:
    return framing.crop_fraction[0] if isinstance(framing.crop_fraction, tuple) else framing.crop_fraction


def _for_timm(model: Model, framing: Preprocessing, classes: int, folder: Path) -> None:
    network: Any = model.module
    require(hasattr(network, "pretrained_cfg"), f"timm has no name for {model.name}. Export it to a .onnx file.")
    channels = framing.channels or 3
    mean, std = _statistics(model, channels)
    assert framing.size is not None
    card = {key: network.pretrained_cfg.get(key) for key in ("first_conv", "classifier", "fixed_input_size")} | {
        "input_size": [channels, *framing.size],
        "interpolation": framing.interpolation,
        "crop_pct": _crop_fraction(framing),
        "crop_mode": "squash" if framing.squash else "border" if framing.border else "center",
        "mean": mean,
        "std": std,
    }
    config = {"architecture": network.pretrained_cfg["architecture"], "num_classes": classes, "pretrained_cfg": card}
    names = {"label_names": model.class_names} if model.class_names else {}
    (folder / "config.json").write_text(json.dumps(config | names, indent=1))
    trained.write_weights(folder / WEIGHTS, network.state_dict())


def _for_transformers(model: Model, framing: Preprocessing, classes: int, folder: Path) -> None:
    import transformers
    from PIL import Image

    network: Any = model.module
    names = model.class_names or [f"LABEL_{index}" for index in range(classes)]
    network.config.id2label = dict(enumerate(names))
    network.config.label2id = {name: index for index, name in enumerate(names)}
    network.save_pretrained(folder)
    assert framing.size is not None
    sides = dict(zip(("height", "width"), framing.size, strict=True))
    mean, std = _statistics(model, framing.channels or 3)
    transformers.BitImageProcessor(
        size=sides if framing.squash else {"shortest_edge": round(min(framing.size) / _crop_fraction(framing))},
        crop_size=sides,
        resample=Image.Resampling[framing.interpolation.upper()],
        image_mean=mean,
        image_std=std,
    ).save_pretrained(folder)
