"""Parquet data sets on the Hugging Face Hub. Only the split in use is downloaded."""

from dataclasses import replace
from pathlib import Path, PurePosixPath

from epsball.data.dataset import Dataset
from epsball.data.formats.parquet import from_parquet_files, has_labels
from epsball.data.request import Request
from epsball.data.splits import KINDS, by_split, in_order
from epsball.runtime.messages import EpsballError, Unavailable, first_line, note, require, silenced, some_of

_PEEK_BYTES = 2**16


def from_hub(name: str, request: Request) -> Dataset:
    asked = (request.split or "").lower()
    alike = [word for word in KINDS if KINDS[word] == KINDS.get(asked)]
    splits = list(dict.fromkeys([asked, *alike])) if asked else in_order(KINDS, request)
    found = _first_with_labels(name, splits, request)
    if found is None:
        raise EpsballError(f"{name} has no Parquet files{f' for the split {asked!r}' if asked else ' with labels'}.")
    split, data = found
    if not asked and KINDS[split] != ("train" if request.training else "test"):
        note(f"Using the {split} split, which has labels. Choose another with --split.")

    def test() -> Dataset | None:
        tests = [word for word in KINDS if KINDS[word] != "train"]
        tested = _first_with_labels(name, tests, replace(request, split=None))
        return None if tested is None else tested[1].beside(data)

    return replace(data, test=test if KINDS.get(split) == "train" else None)


def _first_with_labels(name: str, splits: list[str], request: Request) -> tuple[str, Dataset] | None:
    """A test split may withhold its labels. One that is asked for by name is taken all the same."""
    listing = _listing(name, request)
    for split in splits:
        optional = request.split is None and KINDS[split] != "train"
        if listing is not None and (
            split not in listing or (optional and _withholds_labels(listing[split][0], request))
        ):
            continue
        data = _download(name, split, request)
        if data is not None and (data.labels is not None or not optional):
            return split, data
    return None


def _listing(name: str, request: Request) -> dict[str, list[PurePosixPath]] | None:
    """None if the Hub does not answer. The cache may still have the files."""
    from huggingface_hub import HfFileSystem

    try:
        files = sorted(HfFileSystem().glob(f"datasets/{name}/**/*.parquet"))
    except Exception:  # the Hub's client and its HTTP library each raise their own types
        return None
    return by_split([PurePosixPath(file) for file in files], request.split) or None


def _withholds_labels(file: PurePosixPath, request: Request) -> bool:
    from huggingface_hub import HfFileSystem

    try:
        with silenced(), HfFileSystem().open(str(file), "rb", block_size=_PEEK_BYTES) as remote:
            return not has_labels(remote, Path(file), request)
    except Exception:  # the download will show what is wrong
        return False


def _download(name: str, split: str, request: Request) -> Dataset | None:
    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(name, repo_type="dataset", allow_patterns=f"*{split}*.parquet"))
    except Exception as error:
        raise Unavailable(
            f"There is no file or folder at {name}, and no such data set came from the Hub: {first_line(error)}\n"
            "Check the name and the network."
        ) from error
    files = by_split(sorted(folder.rglob("*.parquet")), split).get(split)
    if not files:
        return None
    parts = sorted({file.parent.relative_to(folder).as_posix() for file in files})
    require(len(parts) == 1, f"{name} has the parts {some_of(parts)}. Give one as a folder, in {folder}.")
    return replace(from_parquet_files(files, replace(request, split=None)), path=Path(name))
