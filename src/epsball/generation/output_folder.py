"""The folder of generated images: claiming it, and the summary and picture beside its shards."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torchvision.utils import make_grid

from epsball.data.decoding import to_picture
from epsball.data.loading import dataset
from epsball.generation.shards import FORMAT_VERSION, GeneratedShards
from epsball.results.folder import locked
from epsball.runtime.distributed import process_group
from epsball.runtime.files import write_atomically
from epsball.runtime.messages import option, require


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    require(_is_free_or_ours(folder), f"{folder} holds other files. Choose an empty folder as {option('out')}.")
    with ExitStack() as stack:
        process_group().on_main(lambda: stack.enter_context(locked(folder)))
        yield


def _is_free_or_ours(folder: Path) -> bool:
    if any(folder.glob("[!.]*.parquet")) or not any(folder.glob("[!.]*")):
        return True  # the shards say whose they are
    with suppress(OSError, ValueError, KeyError, TypeError):
        return bool(json.loads((folder / "summary.json").read_bytes())["kind"] == "generate")
    return False


def summarise(folder: Path, shards: GeneratedShards, about: dict[str, Any]) -> dict[str, Any]:
    summary = {
        "format_version": FORMAT_VERSION,
        "kind": "generate",
        "images": shards.kept,
        "drawn": shards.drawn,
        **about,
        "class_counts": shards.counts.tolist(),
    }
    process_group().on_main(lambda: _write(folder, summary))
    return summary


def _write(folder: Path, summary: dict[str, Any]) -> None:
    images, labels = dataset(folder, limit=100).tensors()
    assert labels is not None
    to_picture(make_grid(images[torch.argsort(labels, stable=True)], nrow=10)).save(folder / "samples.png")
    write_atomically(folder / "summary.json", json.dumps(summary, indent=1).encode())
