"""What every job does around its work: isolation, collecting messages, and writing its folder."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from epsball import store
from epsball.data.dataset import Dataset
from epsball.data.sources import Tensors
from epsball.evaluation.gallery import Example
from epsball.evaluation.settings import Settings
from epsball.messages import Messages, collecting, require
from epsball.models.model import Model
from epsball.models.runtime import isolated, pick_device
from epsball.models.trained import CARD

Folder = str | PathLike[str] | None


@dataclass(frozen=True)
class Result:
    """What a job found."""

    summary: dict[str, Any] = field(repr=False)
    """The contents of summary.json."""
    rows: pd.DataFrame = field(repr=False)
    """The per-image results."""
    warnings: list[str]

    @property
    def cells(self) -> list[dict[str, Any]]:
        """For an attack or transfer: each source, attack and target, with its `fooling_rate` and `interval`."""
        return list(self.summary["cells"])


class Job:
    def __init__(self, kind: str, messages: Messages, stack: ExitStack) -> None:
        self._kind, self._messages, self._stack = kind, messages, stack
        self.folder: Path | None = None
        self._identity: dict[str, Any] = {}

    def write_to(
        self,
        out: Folder,
        overwrite: bool,
        data: Dataset,
        used: Sequence[Model],
        lasting: Sequence[str] = (),
        **options: Any,
    ) -> Path | None:
        """Claims the output folder, if there is one, and returns it. The options tell this job from another.

        `lasting` names the files that the job writes there as it goes, to carry on from after an interruption.
        """
        if out is None:
            return None
        self.record(data, used)
        job = {"kind": self._kind, **self._identity, "data": data_fingerprint(data), **options}
        folder = Path(out).expanduser()
        for model in used:
            own = model.folder is not None and model.folder.resolve() == folder.resolve()
            require(not own or not (folder / CARD).exists(), f"{folder} holds the model itself. Choose another --out.")
        self.folder = self._stack.enter_context(store.writing(folder, job, data, overwrite, lasting))
        return folder

    def record(self, data: Dataset, used: Sequence[Model]) -> None:
        self._identity = {"data": str(data.path or "tensors"), "models": {one.name: one.fingerprint() for one in used}}

    def finish(self, summary: dict[str, Any], rows: pd.DataFrame, examples: Sequence[Example]) -> Result:
        summary = {"format_version": store.FORMAT_VERSION, "kind": self._kind, **summary, **self._identity}
        summary |= {"examples": [example.captions for example in examples], **asdict(self._messages)}
        if self.folder is not None:
            from epsball.report import write_report  # its libraries take a while to import

            store.write_result(self.folder, summary, rows, examples)
            write_report(self.folder)
        return Result(summary, rows, summary["warnings"])


@contextmanager
def running(kind: str, settings: Settings) -> Iterator[Job]:
    with collecting() as messages, isolated(settings.seed, pick_device(settings.device)), ExitStack() as stack:
        yield Job(kind, messages, stack)


def several(value: Any) -> list[Any]:
    """For arguments that take one value or a list."""
    return list(value) if isinstance(value, list | tuple) else [value]


def data_fingerprint(data: Dataset) -> str:
    place = data.path.resolve() if data.path else None
    digest = hashlib.sha256(repr((place, data.names, data.rows, data.labels, data.label_base)).encode())
    if isinstance(data.source, Tensors):
        digest.update(data.source.images.float().cpu().contiguous().numpy().data)
    return digest.hexdigest()[:16]
