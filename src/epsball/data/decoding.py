"""From a picture file to the pixels that a viewer shows, resized and cropped for a model."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageCms, ImageOps
from torch import Tensor

from epsball.core.preprocessing import MOST_INPUT_PIXELS, Preprocessing
from epsball.runtime.messages import EpsballError, first_line, option

SUFFIXES = {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm"}
MOST_PIXELS = 178_956_970
"""In a file. It is where Pillow stops by default."""


def decode(source: Path | bytes, name: str, preprocessing: Preprocessing) -> Tensor:
    """uint8 [C, H, W]. A picture that already has the model's size keeps every pixel."""
    with _reading(name), Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as picture:
        return viewed(picture, name, preprocessing)


def viewed(picture: Image.Image, name: str, preprocessing: Preprocessing) -> Tensor:
    with _reading(name):
        if picture.width * picture.height > MOST_PIXELS:  # the caller may have lifted Pillow's own limit
            raise Image.DecompressionBombError
        if preprocessing.size is None and picture.width * picture.height > MOST_INPUT_PIXELS:
            raise EpsballError(
                f"{name!r} has {picture.width} x {picture.height} pixels, and at most {MOST_INPUT_PIXELS:,} can go "
                f"into a model. Give {option('size')}."
            )
        upright = ImageOps.exif_transpose(picture) if picture.getexif() else picture
        pixels = np.array(preprocessing.apply(_as_viewed(upright, preprocessing.channels)))
    return torch.from_numpy(np.atleast_3d(pixels).transpose(2, 0, 1))


def preprocessed(image: Tensor, preprocessing: Preprocessing) -> Tensor:
    """A picture in memory, as it would be read from a lossless file."""
    if preprocessing.size in (None, image.shape[1:]) and preprocessing.channels in (None, len(image)):
        return image
    return viewed(to_picture(image / 255 if image.dtype == torch.uint8 else image), "in memory", preprocessing)


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except EpsballError:
        raise
    except Image.DecompressionBombError:
        raise EpsballError(f"The image {name!r} is past the limit of {MOST_PIXELS:,} pixels. Shrink it.") from None
    except (OSError, SyntaxError, ValueError, ImageCms.PyCMSError) as error:
        raise EpsballError(f"Cannot read the image {name!r}: {first_line(error)}. Replace or remove it.") from error


def to_picture(image: Tensor) -> Image.Image:
    """A float image in [0, 1] of shape [C, H, W], rounded to 8 bits."""
    pixels = (image.detach() * 255).round().to("cpu", torch.uint8).permute(1, 2, 0).numpy()
    return Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])


def _as_viewed(picture: Image.Image, channels: int | None) -> Image.Image:
    if picture.mode.startswith("I"):  # Pillow's own conversion would clip 16-bit values to white
        picture = Image.fromarray((np.asarray(picture) / 257).round().clip(0, 255).astype(np.uint8))
    elif picture.mode == "F":
        values = np.asarray(picture)
        picture = Image.fromarray((values * (255 if values.max() <= 1 else 1)).round().clip(0, 255).astype(np.uint8))
    elif picture.mode == "CMYK" and (profile := picture.info.get("icc_profile")):
        screen = ImageCms.createProfile("sRGB")
        picture = ImageCms.profileToProfile(picture, io.BytesIO(profile), screen, outputMode="RGB") or picture
    grey = channels == 1 or (channels is None and picture.mode in ("1", "L", "LA"))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    mode = "L" if grey else "RGB"
    return picture if picture.mode == mode else picture.convert(mode)
