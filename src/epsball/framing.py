"""The picture that a model expects."""

import re
from dataclasses import dataclass

from epsball.messages import require

MOST_INPUT_PIXELS = 4096 * 4096

Size = int | str | tuple[int, int]
"""A side length, (height, width), or text such as "224" or "128x192"."""


@dataclass(frozen=True)
class Framing:
    """How a file becomes a model's input. None means "as the file has it"."""

    size: tuple[int, int] | None = None
    channels: int | None = None
    crop_fraction: float = 1.0
    squash: bool = False
    """Resize to `size` whatever the aspect ratio, where the default resizes the short side and crops."""
    interpolation: str = "bicubic"


def parse_size(size: Size) -> tuple[int, int]:
    text = "x".join(map(str, size)) if isinstance(size, tuple | list) else str(size).strip().lower()
    require(
        re.fullmatch(r"[1-9][0-9]{0,5}(x[1-9][0-9]{0,5})?", text) is not None,
        f"A size is a side length or HEIGHTxWIDTH, such as 224 or 128x192, not {size!r}.",
    )
    sides = [int(side) for side in text.split("x")]
    require(sides[0] * sides[-1] <= MOST_INPUT_PIXELS, f"The size {text} is past the limit of 4096 x 4096 pixels.")
    return sides[0], sides[-1]
