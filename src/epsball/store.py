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
from epsball.models.trained import CARD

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
    owned, same_job = _check_safe(folder, job, data, overwrite, (*_ENTRIES, *lasting))
    scratch, is_new = folder / ".unfinished", not folder.exists()
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)

    def take_over(removed: Sequence[str], entries: Sequence[str]) -> None:
        for name in removed:
            if (folder / name).exists():
                (folder / name).rename(scratch / f"replaced-{name}")
        write_atomically(folder / RESULT_MARKER, json.dumps(job | {"entries": entries}, indent=1).encode())

    try:
        if lasting and not same_job:
            take_over(owned, lasting)
        yield scratch
        written = [name for name in _ENTRIES if (scratch / name).exists()]
        # A trained model outlives another kind of job that is told to overwrite its report.
        kept = [name for name in dict.fromkeys([*owned, *lasting]) if name not in _ENTRIES]
        take_over([name for name in owned if name in _ENTRIES], [*kept, *written])
        for name in written:
            (scratch / name).rename(folder / name)
    finally:
        shutil.rmtree(scratch)
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


def _check_safe(
    folder: Path, job: dict[str, Any], data: Dataset, overwrite: bool, entries: Sequence[str]
) -> tuple[list[str], bool]:
    """Raises if writing would lose anything unasked. Returns what an earlier job wrote, and whether it was this one."""
    require(not folder.is_file(), f"{folder} is a file. Give a folder as --out.")
    if data.path is not None:
        source, place = data.path.resolve(), folder.resolve()
        inside = source == place or any(source.is_relative_to(place / name) for name in entries)
        require(not inside, f"Results in {folder} would mix with or replace the input. Choose another --out.")
    marker = folder / RESULT_MARKER
    earlier = json.loads(marker.read_bytes()) if marker.is_file() else {}
    listed = earlier.pop("entries", [])
    owned = [path.name for path in folder.glob("*") if path.name in listed]
    foreign = [name for name in entries if (folder / name).exists() and name not in owned]
    require(not foreign, f"{folder} holds {some_of(foreign)}, which is no result of epsball's. Choose another --out.")
    require(
        earlier == job or overwrite or not set(owned) - {CARD},  # a card alone is a run that finished no epoch
        f"{folder} holds a different job's result. Choose another --out, or give --overwrite.",
    )
    if "summary.json" in owned:
        note(f"This run replaces the result in {folder}.")
    return owned, earlier == job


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
