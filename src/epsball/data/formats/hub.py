"""Parquet data sets on the Hugging Face Hub. Only the split in use is downloaded."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath

import huggingface_hub

from epsball.data.dataset import Dataset
from epsball.data.formats.parquet import from_parquet_files, has_labels
from epsball.data.splits import KINDS, Request, by_split, choose_if_any, in_order, kind_of
from epsball.runtime.downloads import limit_hub_timeout
from epsball.runtime.messages import EpsballError, Unavailable, first_line, require, silenced, some_of

_PEEK_BYTES = 2**16


def from_hub(name: str, request: Request) -> Dataset:
    limit_hub_timeout()
    # If the Hub does not answer, the cache may still have any of the splits.
    listing = _listing(name, request) or {split.lower(): [] for split in (*KINDS, request.split) if split}
    splits = {split: partial(_open_split, name, split, files, request) for split, files in listing.items()}
    if (data := choose_if_any(splits, request)) is None:
        wanted = f"for the split {request.split!r}" if request.split else "with labels"
        raise EpsballError(f"{name} has no Parquet files {wanted}.")
    return data


def _listing(name: str, request: Request) -> dict[str, list[PurePosixPath]]:
    with suppress(Exception):  # the Hub's client and its HTTP library each raise their own types
        files = sorted(huggingface_hub.HfFileSystem().glob(f"datasets/{name}/**/*.parquet"))
        return by_split([PurePosixPath(file) for file in files], request.split)
    return {}


def _open_split(name: str, split: str, listed: list[PurePosixPath], request: Request) -> Dataset | None:
    """A test split may withhold its labels. One that is asked for by name is taken all the same."""
    is_asked_for = request.split is not None and kind_of(request.split) == kind_of(split)
    if listed and not is_asked_for and kind_of(split) != "train" and _withholds_labels(listed[0], request):
        return None
    folder = _download(name, split)
    cached = by_split(sorted(folder.rglob("*.parquet")), split)
    if not (matching := in_order(cached, Request(split))):
        return None
    files = cached[matching[0]]
    parts = sorted({file.parent.relative_to(folder).as_posix() for file in files})
    require(len(parts) == 1, f"{name} has the parts {some_of(parts)}. Give one as a folder, in {folder}.")
    # The other splits' labels are not worth their download.
    return replace(from_parquet_files(files, request.without_split()), path=Path(name), other_labels=tuple)


def _withholds_labels(file: PurePosixPath, request: Request) -> bool:
    # After a failure, the download will show what is wrong.
    with (
        suppress(Exception),
        silenced(),
        huggingface_hub.HfFileSystem().open(str(file), "rb", block_size=_PEEK_BYTES) as remote,
    ):
        return not has_labels(remote, Path(file), request)
    return False


def _download(name: str, split: str) -> Path:
    try:
        return Path(huggingface_hub.snapshot_download(name, repo_type="dataset", allow_patterns=f"*{split}*.parquet"))
    except Exception as error:
        raise Unavailable(
            f"There is no file or folder at {name}, and no such data set came from the Hub: {first_line(error)}\n"
            "Check the name and the network."
        ) from error
