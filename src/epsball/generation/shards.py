"""Generated images on disk: Parquet shards in Hugging Face's layout, each of which says how it was made."""

import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor

from epsball.data.decoding import to_picture
from epsball.files import write_atomically
from epsball.messages import DifferentJob
from epsball.team import team

FORMAT_VERSION = 1


class Shards:
    """The shards in a folder. Opening it reads what an earlier run of the same job has finished."""

    def __init__(self, folder: Path, about: dict[str, Any], classes: int, class_names: Sequence[str] | None) -> None:
        self._folder, self._about, self._class_names = folder, {"format_version": FORMAT_VERSION, **about}, class_names
        self.counts = torch.zeros(classes, dtype=torch.long)
        self.drawn = 0
        """Images drawn so far, kept or not. It is the next one's id."""
        self._written = 0
        self._waiting: list[dict[str, Any]] = []
        for path in sorted(folder.glob("*.parquet")):
            stored = json.loads((pq.read_schema(path).metadata or {}).get(b"epsball", "{}"))
            self.drawn = stored.pop("drawn", 0)
            different = sorted(key for key in self._about if stored.get(key) != self._about[key])
            if different:
                raise DifferentJob(f"{path} was made with another {', '.join(different)}. Choose another --out.")
            labels = torch.tensor(pq.read_table(path, columns=["label"]).column(0).to_pylist(), dtype=torch.long)
            self.counts += labels.bincount(minlength=classes)
            self._written = int(path.stem.partition("-")[2]) + 1

    @property
    def kept(self) -> int:
        return int(self.counts.sum())

    def add(self, id_: int, image: Tensor, label: int, confidence: float) -> None:
        self.counts[label] += 1
        if not team().leads:
            return
        buffer = io.BytesIO()
        to_picture(image / 255).save(buffer, "png")
        picture = {"bytes": buffer.getvalue(), "path": f"{id_}.png"}
        self._waiting.append({"image": picture, "label": label, "confidence": confidence, "id": id_})

    def flush(self) -> None:
        if not self._waiting:
            return
        features: dict[str, Any] = {"image": {"_type": "Image"}}
        if self._class_names:
            features["label"] = {"_type": "ClassLabel", "names": list(self._class_names)}
        metadata = {"epsball": self._about | {"drawn": self.drawn}, "huggingface": {"info": {"features": features}}}
        table = pa.Table.from_pylist(
            self._waiting, metadata={key: json.dumps(value) for key, value in metadata.items()}
        )
        buffer = io.BytesIO()
        pq.write_table(table, buffer, row_group_size=1024)
        self._folder.mkdir(parents=True, exist_ok=True)
        write_atomically(self._folder / f"train-{self._written:05d}.parquet", buffer.getbuffer())
        self._written, self._waiting = self._written + 1, []
