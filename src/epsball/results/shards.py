"""Per-image results on disk, found again by a hash of everything that they depend on.

A `ShardStore` is a folder of tables, each named by a hash of the settings that its rows share. A `ShardTable` is a
folder of Parquet files, one for each batch of rows that was added, and a row's "key" is a hash of what is its own.
"""

import io
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor

from epsball.core.hashing import digest
from epsball.runtime.files import write_atomically
from epsball.runtime.messages import note

FORMAT_VERSION = 1

Record = dict[str, Any]

_CODE = digest(torch.__version__, *(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))))
"""In every table's name. It is taken on import, since the files may be edited while this process runs."""


def as_rows(columns: Mapping[str, Iterable[Any]]) -> list[Record]:
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def as_parquet(rows: Sequence[Record], metadata: dict[str, Any], **options: Any) -> memoryview:
    """With checksums, so that damage is noticed when it is read. The metadata's values are stored as JSON."""
    table = pa.Table.from_pylist(rows, metadata={key: json.dumps(value) for key, value in metadata.items()})
    pq.write_table(table, buffer := io.BytesIO(), write_page_checksum=True, **options)
    return buffer.getbuffer()


class ShardTable:
    """Rows by key, in Parquet shards that are written whole and never changed. Without a folder it keeps nothing.

    A row may have an "image", which stays on disk until it is asked for.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._rows: dict[str, Record] = {}
        self._shard_of: dict[str, Path] = {}
        self._known_shards: set[Path] = set()

    def refresh(self) -> None:
        """Takes in the shards that have appeared."""
        shards = set(self._folder.glob("*.parquet")) if self._folder else set()
        for path in sorted(shards - self._known_shards):
            self._remember(path, _read(path, images=False))

    def get(self, key: str) -> Record | None:
        return self._rows.get(key)

    def images(self, keys: Iterable[str]) -> dict[str, Tensor]:
        """Those of the rows that have one."""
        wanted = set(keys)
        rows = (row for path in {self._shard_of[key] for key in wanted} for row in _read(path, images=True))
        return {
            row["key"]: torch.from_numpy(np.load(io.BytesIO(row["image"])))
            for row in rows
            if row["key"] in wanted and row["image"]
        }

    def once(self, key: str, make: Callable[[], Tensor]) -> Tensor:
        """The tensor under this key, which is made and stored if it is not there."""
        if self.get(key) and (stored := self.images([key])):
            return stored[key]
        made = make().cpu()
        self.add([{"key": key, "image": made}])
        return made

    def add(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """Writes one shard. Each row has a "key"."""
        if self._folder is None or not rows:
            return
        content = as_parquet(
            [{**row, "image": _encoded(row.get("image"))} for row in rows],
            {"format_version": FORMAT_VERSION},
            compression="none",
            use_dictionary=False,
            write_statistics=False,
        )
        self._folder.mkdir(parents=True, exist_ok=True)
        path = self._folder / f"{digest(*(row['key'] for row in rows))}.parquet"
        write_atomically(path, content)
        self._remember(path, rows)

    def _remember(self, path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
        self._known_shards.add(path)
        for row in rows:
            self._rows[row["key"]] = {name: value for name, value in row.items() if name != "image"}
            self._shard_of[row["key"]] = path


class ShardStore:
    """The tables in a folder."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder
        self._tables: dict[str, ShardTable] = {}

    def hashes(self, images: Tensor) -> list[str]:
        """Of each image's pixels. They are empty where nothing is kept, which saves the work."""
        return [""] * len(images) if self.folder is None else [digest(image) for image in images.cpu()]

    def table(self, kind: str, *settings: object) -> ShardTable:
        """The table for one kind of result under these settings. Other code of epsball's has other tables."""
        if self.folder is None:
            return ShardTable()
        name = f"{kind}-{digest(_CODE, *settings)[:20]}"
        table = self._tables.setdefault(name, ShardTable(self.folder / name))
        table.refresh()
        return table


def _encoded(image: Tensor | None) -> bytes:
    if image is None:
        return b""
    np.save(buffer := io.BytesIO(), image.cpu().numpy())
    return buffer.getvalue()


def _read(path: Path, images: bool) -> list[Record]:
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            columns = ["key", "image"] if images else [name for name in file.schema_arrow.names if name != "image"]
            return list(file.read(columns, use_threads=False).to_pylist())
    except (pa.ArrowException, OSError):
        note(f"{path} is damaged, so its work is done again.")
        return []
