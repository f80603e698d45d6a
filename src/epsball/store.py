"""The folder that a job writes."""

import json
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import pandas as pd
from torch import Tensor

from epsball.data.dataset import Dataset
from epsball.data.decoding import to_picture
from epsball.data.folders import RESULT_MARKER
from epsball.evaluation.gallery import Example
from epsball.files import write_atomically
from epsball.messages import EpsballError, note, require, some_of

FORMAT_VERSION = 1

_ENTRIES = ("summary.json", "results.parquet", "report.html", "gallery", "images", "clean", "heads")


@contextmanager
def writing(
    folder: Path, job: dict[str, Any], data: Dataset, overwrite: bool, lasting: Sequence[str]
) -> Iterator[Path]:
    """Yields a scratch folder whose contents replace those of `folder` only if the job succeeds.

    A result of the same job is replaced, one of another job needs `overwrite`, and other files are never touched.
    The `lasting` files are written in place by the job, and are kept for it if it is the same one.
    """
    job = json.loads(json.dumps({"format_version": FORMAT_VERSION, **job}))
    same_job = _check_safe(folder, job, data, overwrite, (*_ENTRIES, *lasting))
    scratch, is_new = folder / ".unfinished", not folder.exists()
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)

    def take_over(names: Sequence[str]) -> None:
        for name in names:
            if (folder / name).exists():
                (folder / name).rename(scratch / f"replaced-{name}")
        write_atomically(folder / RESULT_MARKER, json.dumps(job, indent=1).encode())

    try:
        if lasting and not same_job:
            take_over((*_ENTRIES, *lasting))
        yield scratch
        take_over(_ENTRIES)
        for name in _ENTRIES:
            if (scratch / name).exists():
                (scratch / name).rename(folder / name)
    finally:
        shutil.rmtree(scratch)
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


def _check_safe(folder: Path, job: dict[str, Any], data: Dataset, overwrite: bool, entries: Sequence[str]) -> bool:
    """Raises if writing would lose anything unasked. Returns whether the folder holds files of the same job."""
    require(not folder.is_file(), f"{folder} is a file. Give a folder as --out.")
    if data.path is not None:
        source, place = data.path.resolve(), folder.resolve()
        inside = source == place or any(source.is_relative_to(place / name) for name in entries)
        require(not inside, f"Results in {folder} would mix with or replace the input. Choose another --out.")
    present = [name for name in entries if (folder / name).exists()]
    if not present:
        return False
    marker = folder / RESULT_MARKER
    require(marker.is_file(), f"{folder} holds {some_of(present)}, which epsball did not write. Choose another --out.")
    same_job = bool(json.loads(marker.read_bytes()) == job)
    require(
        same_job or overwrite, f"{folder} holds a different job's result. Choose another --out, or give --overwrite."
    )
    if (folder / "summary.json").exists():
        note(f"This run replaces the result in {folder}.")
    return same_job


def png_names(data: Dataset) -> dict[int, str]:
    """A file name for each image id. Inputs that differ only in suffix or letter case stay apart."""
    stems = {row: str(PurePosixPath(data.names[row]).with_suffix("")) for row in data.rows}
    for ending in ("", "-{}"):
        uses = Counter(stem.casefold() for stem in stems.values())
        stems |= {row: data.names[row] + ending.format(row) for row, stem in stems.items() if uses[stem.casefold()] > 1}
    return {row: f"{stem}.png" for row, stem in stems.items()}


def write_png(image: Tensor, path: Path) -> None:
    require(len(image) in (1, 3), f"Only grey and RGB images can be saved, and these have {len(image)} channels.")
    path.parent.mkdir(parents=True, exist_ok=True)
    to_picture(image).save(path, compress_level=1)  # noise hardly compresses, so more effort is wasted


def write_result(folder: Path, summary: dict[str, Any], rows: pd.DataFrame, examples: Sequence[Example]) -> None:
    for index, example in enumerate(examples):
        for name, picture in example.pictures.items():
            write_png(picture, folder / "gallery" / f"{index}-{name}.png")
    rows.attrs["format_version"] = FORMAT_VERSION
    rows.to_parquet(folder / "results.parquet", index=False)
    (folder / "summary.json").write_text(json.dumps(summary, indent=1))


def read_summary(folder: Path) -> dict[str, Any]:
    try:
        summary: dict[str, Any] = json.loads((folder / "summary.json").read_bytes())
        newer = summary["format_version"] > FORMAT_VERSION
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise EpsballError(f"{folder} holds no summary.json from epsball.") from error
    require(not newer, f"{folder} was written by a newer epsball. Upgrade it.")
    return summary
