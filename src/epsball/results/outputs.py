"""The files of a result."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import pandas as pd
from torch import Tensor

from epsball.data.dataset import Dataset
from epsball.data.decoding import to_picture
from epsball.runtime.messages import require

_LONGEST_STEM = 230
"""Bytes. File systems allow 255."""


@dataclass(frozen=True)
class Example:
    captions: dict[str, str | float | bool]
    pictures: dict[str, Tensor]
    """[C, H, W]: clean, adversarial, perturbation, and where Grad-CAM works, clean_cam and adversarial_cam."""


def png_names(data: Dataset) -> dict[int, str]:
    """A file name for each image id, inside its folder. Inputs that differ only in suffix or letter case stay apart."""
    whole = {row: _tame(data.names[row]) for row in data.rows}
    stems = {row: str(PurePosixPath(name).with_suffix("")) for row, name in whole.items()}
    for ending in ("", "-{}"):
        uses = Counter(stem.casefold() for stem in stems.values())
        stems |= {row: whole[row] + ending.format(row) for row, stem in stems.items() if uses[stem.casefold()] > 1}
    return {row: f"{stem}.png" for row, stem in stems.items()}


def _tame(name: str) -> str:
    parts = [part.encode(errors="replace")[:_LONGEST_STEM].decode(errors="ignore") for part in name.split("/")]
    return "/".join(part for part in parts if part not in ("", ".", "..")) or "image"


def write_png(image: Tensor, path: Path) -> None:
    require(len(image) in (1, 3), f"Only grey and RGB images can be saved, and these have {len(image)} channels.")
    path.parent.mkdir(parents=True, exist_ok=True)
    to_picture(image).save(path, compress_level=1)  # noise hardly compresses, so more effort is wasted


def write_result(folder: Path, summary: dict[str, Any], rows: pd.DataFrame, examples: Sequence[Example]) -> None:
    for index, example in enumerate(examples):
        for name, picture in example.pictures.items():
            write_png(picture, folder / "gallery" / f"{index}-{name}.png")
    rows.attrs["format_version"] = summary["format_version"]
    rows.to_parquet(folder / "results.parquet", index=False)
    (folder / "summary.json").write_text(json.dumps(summary, indent=1))
