"""Telling a result's files from those that the user has put among them, and from the job's own inputs."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from epsball.results.kinds import report_of
from epsball.runtime.messages import EpsballError, option

FOLDERS = ("tables", "gallery", "images", "clean", "heads", "adversarial")

_ALWAYS_OURS = re.compile(
    r"gallery/(\d+/)?(\d+-[a-z_]+|samples)\.png|(heads/[0-9a-f]{16}|adversarial/part-\d{5})\.safetensors"
)


def users_files(folder: Path) -> list[Path]:
    """The files in a result's sub-folders that its job did not write, as relative paths."""
    found = [
        Path(parent, name).relative_to(folder)
        for top in FOLDERS
        for parent, folders, files in os.walk(folder / top)
        for name in (*files, *(name for name in folders if Path(parent, name).is_symlink()))
    ]
    written = _tables(folder) | _pictures(folder) if found else set()
    return [path for path in found if path.as_posix() not in written and not _ALWAYS_OURS.fullmatch(path.as_posix())]


def _tables(folder: Path) -> set[str]:
    with suppress(OSError, ValueError, LookupError, TypeError):
        tables = report_of(json.loads((folder / "summary.json").read_bytes())).tables()
        return {f"tables/{table.name}.{suffix}" for table in tables for suffix in ("csv", "md", "tex")}
    return set()


def _pictures(folder: Path) -> set[str]:
    import pyarrow.parquet as pq

    with suppress(OSError, ValueError, KeyError), pq.ParquetFile(folder / "results.parquet") as file:
        names = file.read(["file"]).column("file").to_pylist()
        return {f"{top}/{name}" for top in ("images", "clean") for name in names}
    return set()


def refuse_inputs_inside(folder: Path, replaceable: Sequence[str], inputs: Iterable[Path]) -> None:
    """Raises if an input is the folder, or is in one of these entries of it, also by way of a link."""
    place = folder.resolve()
    at_risk = [place / name for name in replaceable]

    def is_at_risk(path: Path) -> bool:
        return any(map(path.resolve().is_relative_to, at_risk))

    is_directory_at_risk = cache(is_at_risk)  # most inputs share a few folders, and resolving one is slow
    for path in inputs:
        is_plain_file = not path.is_symlink() and not path.is_dir() and path.name not in replaceable
        is_inside = is_directory_at_risk(path.parent) if is_plain_file else is_at_risk(path) or path.resolve() == place
        if is_inside:
            raise EpsballError(
                f"Results in {folder} would mix with or replace the input {path}. Choose another {option('out')}."
            )
