"""The folder of generated images: a summary, and Parquet shards in Hugging Face's layout that say how each was made."""

import io
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor
from torchvision.utils import make_grid

from epsball.data.decoding import to_picture
from epsball.data.loading import dataset
from epsball.results.folder import locked
from epsball.results.shards import as_parquet
from epsball.runtime.distributed import process_group
from epsball.runtime.files import write_atomically
from epsball.runtime.messages import DifferentJob, EpsballError, first_line, option, require

FORMAT_VERSION = 1
_SHARD = re.compile(r"train-(\d+)\.parquet")
_RECHECKED = 16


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


class GeneratedShards:
    """The shards in a folder. Opening it reads what an earlier run of the same job has finished."""

    def __init__(
        self,
        folder: Path,
        about: dict[str, Any],
        settings: dict[str, str],
        sampler_settings: dict[str, Any],
        classes: int,
        class_names: Sequence[str] | None,
    ) -> None:
        self._folder = folder
        self._about = {"format_version": FORMAT_VERSION, **about}
        self._settings = settings
        self._record = self._about | {"sampler_settings": sampler_settings}
        """Those follow from the rest, apart from the precision, which a later run may change."""
        self._class_names = class_names
        self.counts = torch.zeros(classes, dtype=torch.long)
        self.drawn = 0
        """Images drawn so far, kept or not. It is the next one's id."""
        self.has_settings = False
        """The generator's settings were stored, and are the same."""
        self.sample: list[dict[str, Any]] = []
        """A few of the latest stored rows."""
        self._written = 0
        self._waiting: list[dict[str, Any]] = []
        for path in sorted(folder.glob("[!.]*.parquet")):
            self._take_in(path)

    def _take_in(self, path: Path) -> None:
        try:
            with pq.ParquetFile(path, page_checksum_verification=True) as file:
                metadata = file.schema_arrow.metadata or {}
                name = _SHARD.fullmatch(path.name)
                table = file.read() if name and b"epsball" in metadata else None
            stored = json.loads(metadata.get(b"epsball", "{}"))
        except (OSError, ValueError, pa.ArrowException) as error:
            raise EpsballError(
                f"{path} is damaged ({first_line(error)}). Move it out of the folder and run this again: the other "
                "shards are kept, and its images are replaced."
            ) from error
        if name is None or table is None:
            raise DifferentJob(
                f"{path} is no shard of this job. Move it out of the folder, or choose another {option('out')}."
            )
        if different := self._differences(stored, json.loads(metadata[b"huggingface"])["info"]["features"]):
            raise DifferentJob(f"{path} was made with another {', '.join(different)}. Choose another {option('out')}.")
        labels = torch.tensor(table["label"].to_pylist(), dtype=torch.long)
        if labels.max() >= len(self.counts):
            raise DifferentJob(f"{path} was made with a labeller of more classes. Choose another {option('out')}.")
        self.counts += labels.bincount(minlength=len(self.counts))
        self.drawn = max(self.drawn, stored["drawn"])
        self.has_settings |= "generator_settings" in stored
        self.sample = (table.slice(0, _RECHECKED).to_pylist() + self.sample)[:_RECHECKED]
        self._written = max(self._written, int(name[1]) + 1)

    def _differences(self, stored: dict[str, Any], features: dict[str, Any]) -> list[str]:
        different = sorted(key for key in self._about if stored.get(key) != self._about[key])
        # A setting that only one side has came or went with a version of diffusers.
        earlier = stored.get("generator_settings", {})
        different += [key for key, value in self._settings.items() if earlier.get(key, value) != value]
        names = features.get("label", {}).get("names")
        if names and self._class_names and names != list(self._class_names):
            different.append("list of class names")
        return different

    @property
    def kept(self) -> int:
        return int(self.counts.sum())

    def add(self, id_: int, image: Tensor, label: int, confidence: float | None) -> None:
        self.counts[label] += 1
        if not process_group().is_main:
            return
        to_picture(image / 255).save(buffer := io.BytesIO(), "png")
        picture = {"bytes": buffer.getvalue(), "path": f"{id_}.png"}
        self._waiting.append({"image": picture, "label": label, "confidence": confidence, "id": id_})

    def flush(self) -> None:
        if not self._waiting:
            return
        features: dict[str, Any] = {"image": {"_type": "Image"}}
        if self._class_names:
            features["label"] = {"_type": "ClassLabel", "names": list(self._class_names)}
        about = self._record | {"drawn": self.drawn, "generator_settings": self._settings}
        metadata = {"epsball": about, "huggingface": {"info": {"features": features}}}
        content = as_parquet(self._waiting, metadata, row_group_size=1024)
        write_atomically(self._folder / f"train-{self._written:05d}.parquet", content)
        self._written += 1
        self._waiting = []

    def summarise(self, labeller: str | None) -> dict[str, Any]:
        """Writes the summary and a picture of some samples, and returns the summary."""
        summary = {
            **self._record,
            "kind": "generate",
            "images": self.kept,
            "drawn": self.drawn,
            "labeller": labeller,
            "class_counts": self.counts.tolist(),
        }
        process_group().on_main(lambda: _write_summary(self._folder, summary))
        return summary


def _write_summary(folder: Path, summary: dict[str, Any]) -> None:
    images, labels = dataset(folder, limit=100).tensors()
    assert labels is not None
    to_picture(make_grid(images[torch.argsort(labels, stable=True)], nrow=10)).save(folder / "samples.png")
    write_atomically(folder / "summary.json", json.dumps(summary, indent=1).encode())
