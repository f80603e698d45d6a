"""Colours and pictures, embedded in the page."""

import base64
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex
from PIL import Image


def heat(rate: float | None) -> str:
    """CSS for a cell of the heat map."""
    if rate is None:
        return ""
    return f"background:{to_hex(colormaps['YlOrRd'](0.9 * rate))};color:{'#fff' if rate > 0.72 else '#1c1c1c'}"


@dataclass(frozen=True)
class Gallery:
    """A result's pictures, as data URLs. A study has a sub-folder for each cell."""

    folder: Path

    def examples(self, summary: dict[str, Any], cell: int | str = "") -> list[dict[str, Any]]:
        return [
            {**captions, "pictures": _example_pictures(self.folder / str(cell), index)}
            for index, captions in enumerate(summary.get("examples", ()))
        ]

    def samples(self, cell: int) -> str | None:
        picture = _read(self.folder / str(cell) / "samples.png")
        return None if picture is None else _embedded(picture, "png")


def data_url(content: io.BytesIO, image_type: str) -> str:
    return f"data:image/{image_type};base64,{base64.b64encode(content.getvalue()).decode()}"


def _example_pictures(folder: Path, index: int) -> dict[str, str]:
    files = {path.stem.partition("-")[2]: path for path in folder.glob(f"{index}-*.png")}
    pictures = {name: picture for name, path in files.items() if (picture := _read(path))}
    for name in ("clean", "adversarial"):
        if (cam := pictures.pop(f"{name}_cam", None)) and name in pictures:
            colours = Image.fromarray(colormaps["turbo"](np.asarray(cam)[..., 0], bytes=True)[..., :3])
            pictures[f"{name}_cam"] = Image.blend(pictures[name], colours, 0.5)
    return {name: _embedded(picture, "jpeg" if name.endswith("_cam") else "png") for name, picture in pictures.items()}


def _read(path: Path) -> Image.Image | None:
    """A lost picture must not cost the figures their page."""
    try:
        with Image.open(path) as picture:
            return picture.convert("RGB")
    except OSError:
        return None


def _embedded(picture: Image.Image, image_type: str) -> str:
    picture.save(buffer := io.BytesIO(), image_type, quality=90)
    return data_url(buffer, image_type)
