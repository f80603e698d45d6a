"""Colours and pictures, embedded in the page."""

import base64
import io
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex
from PIL import Image


def heat(rate: float | None) -> str:
    """CSS for a cell of the heat map."""
    if rate is None:
        return ""
    return f"background:{to_hex(colormaps['YlOrRd'](0.9 * rate))};color:{'#fff' if rate > 0.72 else '#1c1c1c'}"


def example_pictures(gallery: Path, index: int) -> dict[str, str]:
    files = {path.stem.partition("-")[2]: path for path in gallery.glob(f"{index}-*.png")}
    pictures = {name: picture for name, path in files.items() if (picture := _read(path))}
    for name in ("clean", "adversarial"):
        if (cam := pictures.pop(f"{name}_cam", None)) and name in pictures:
            colours = Image.fromarray(colormaps["turbo"](np.asarray(cam)[..., 0], bytes=True)[..., :3])
            pictures[f"{name}_cam"] = Image.blend(pictures[name], colours, 0.5)
    return {name: _data_url(picture, lossless=not name.endswith("_cam")) for name, picture in pictures.items()}


def samples(gallery: Path) -> str | None:
    picture = _read(gallery / "samples.png")
    return None if picture is None else _data_url(picture, lossless=True)


def _read(path: Path) -> Image.Image | None:
    """A lost picture must not cost the figures their page."""
    try:
        with Image.open(path) as picture:
            return picture.convert("RGB")
    except OSError:
        return None


def _data_url(picture: Image.Image, lossless: bool) -> str:
    kind, buffer = "png" if lossless else "jpeg", io.BytesIO()
    picture.save(buffer, kind, quality=90)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
