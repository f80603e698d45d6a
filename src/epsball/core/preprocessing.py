"""The picture that a model expects."""

import math
import re
from dataclasses import dataclass, field
from fractions import Fraction

from PIL import Image

from epsball.runtime.messages import require

MOST_INPUT_PIXELS = 4096 * 4096

Size = int | str | tuple[int, int]
"""A side length, (height, width), or text such as "224" or "128x192"."""


@dataclass(frozen=True)
class Preprocessing:
    """How a file becomes a model's input. None means "as the file has it"."""

    size: tuple[int, int] | None = None
    channels: int | None = None
    crop_fraction: float | tuple[float, float] = 1.0
    """The share of the resized picture's height and width that is kept. Above 1, a margin is added."""
    squash: bool = False
    """Resize to `size` whatever the aspect ratio, where the default resizes the short side and crops."""
    interpolation: str = "bicubic"
    # Stored training runs are recognised by the repr of the fields above.
    border: bool = field(default=False, repr=False)
    """Resize the long side and add a margin, so that nothing is cut off."""
    fill: tuple[int, ...] = field(default=(0,), repr=False)
    """The margin's colour."""
    rounds_sides: bool = field(default=False, repr=False)
    """A resized side goes to the nearest whole pixel, where the default rounds down."""
    floors_offset: bool = field(default=False, repr=False)
    """The crop's corner is rounded down, where the default takes the nearest whole pixel."""
    crops_first: bool = field(default=False, repr=False)
    """A square is cut at the picture's own pixels and then resized, where the default resizes first."""

    def apply(self, picture: Image.Image) -> Image.Image:
        """A picture that already has the size keeps every pixel."""
        if self.size is None or picture.size[::-1] == self.size:
            return picture
        height, width = self.size
        resampling = Image.Resampling[self.interpolation.upper()]
        if self.crops_first:
            return self._central_square(picture).resize((width, height), resampling)
        full_height, full_width = self._resized(self.size, picture)
        shown_height, shown_width = min(height, full_height), min(width, full_width)
        whole = math.floor if self.floors_offset else round
        left, top = whole((full_width - shown_width) / 2), whole((full_height - shown_height) / 2)
        across, down = Fraction(picture.width, full_width), Fraction(picture.height, full_height)
        right, bottom = left + shown_width, top + shown_height
        box = (float(left * across), float(top * down), float(right * across), float(bottom * down))
        shown = picture.resize((shown_width, shown_height), resampling, box)
        if shown.size == (width, height):
            return shown
        bands = len(picture.getbands())
        fill = self.fill if len(self.fill) == bands else self.fill[:1] * bands
        padded = Image.new(picture.mode, (width, height), fill)
        padded.paste(shown, ((width - shown_width) // 2, (height - shown_height) // 2))
        return padded

    @property
    def _fractions(self) -> tuple[float, float]:
        return self.crop_fraction if isinstance(self.crop_fraction, tuple) else (self.crop_fraction, self.crop_fraction)

    def _central_square(self, picture: Image.Image) -> Image.Image:
        height, width = (max(int(fraction * min(picture.size)), 1) for fraction in self._fractions)
        left, top = (picture.width - width) // 2, (picture.height - height) // 2
        return picture.crop((left, top, left + width, top + height))

    def _resized(self, size: tuple[int, int], picture: Image.Image) -> tuple[int, int]:
        """The whole picture's height and width if it were resized before the crop, as the libraries do it."""
        height, width = (math.floor(side / kept + 1e-6) for side, kept in zip(size, self._fractions, strict=True))
        if self.squash:
            return height, width
        scale = (min if self.border else max)(Fraction(height, picture.height), Fraction(width, picture.width))
        whole = round if self.rounds_sides else math.floor
        return max(whole(picture.height * scale), 1), max(whole(picture.width * scale), 1)


def parse_size(size: Size) -> tuple[int, int]:
    text = "x".join(map(str, size)) if isinstance(size, tuple | list) else str(size).strip().lower()
    require(
        re.fullmatch(r"[1-9][0-9]{0,5}(x[1-9][0-9]{0,5})?", text) is not None,
        f"A size is a side length or HEIGHTxWIDTH, such as 224 or 128x192, not {size!r}.",
    )
    sides = [int(side) for side in text.split("x")]
    require(sides[0] * sides[-1] <= MOST_INPUT_PIXELS, f"The size {text} is past the limit of 4096 x 4096 pixels.")
    return sides[0], sides[-1]
