"""What every job does around its work: isolation, collecting messages, and writing its folder."""

import errno
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from epsball.core.threats import parse_threat
from epsball.data.dataset import Dataset
from epsball.data.loading import dataset
from epsball.evaluation.normalisation import mention_guess, with_best_normalisation
from epsball.evaluation.queries import with_limit
from epsball.evaluation.samples import Samples
from epsball.evaluation.settings import Settings
from epsball.models.loading.load import ModelLike, as_model
from epsball.models.model import Model
from epsball.results.folder import FORMAT_VERSION, SCRATCH, SHARDS, OutputLock
from epsball.results.outputs import Example, write_result
from epsball.results.shards import ShardStore
from epsball.runtime.devices import Device, pick_device
from epsball.runtime.distributed import process_group
from epsball.runtime.files import CARD
from epsball.runtime.isolation import isolated
from epsball.runtime.messages import DiskFull, Messages, collecting, option, require

Folder = str | PathLike[str] | None

common_shards: ContextVar[ShardStore | None] = ContextVar("shards", default=None)
"""A study sets it, so that none of its jobs repeats another's work."""


@dataclass
class Job:
    """Every process has one. Only the main process's holds the lock on the folder."""

    kind: str
    settings: Settings
    _messages: Messages
    _stack: ExitStack
    folder: Path | None = None
    """Where to write. Its contents move to the real folder when the job succeeds."""
    shards: ShardStore = field(default_factory=ShardStore)
    _lock: OutputLock | None = None
    _record: dict[str, Any] = field(default_factory=dict)

    def samples(self, model: ModelLike, images: Any, labels: Any) -> Samples:
        """The data as the diagnosed model takes it."""
        data = dataset(images, labels)
        device = self.settings.device
        return Samples.of(data, model_for(data, model, device), device, self.settings.batch_size)

    def write_to(
        self,
        out: Folder,
        overwrite: bool,
        data: Dataset | None,
        used: Sequence[Model],
        *,
        other_inputs: Sequence[Dataset | Path] = (),
        lasting: Sequence[str] = (),
    ) -> Path | None:
        """Claims the output folder, if there is one.

        `lasting` names the files that the job writes as it goes, to carry on from after an interruption. It returns
        the folder for those.
        """
        if out is None:
            return None
        folder = Path(out).expanduser()
        origins = [part.folder for model in used for part in model.modules() if isinstance(part, Model)]
        holds_model = (folder / CARD).exists() and any(one and one.resolve() == folder.resolve() for one in origins)
        require(not holds_model, f"{folder} holds the model itself. Choose another {option('out')}.")

        def claim() -> Path:
            self._lock = OutputLock(folder, overwrite, lasting)
            self._stack.enter_context(self._lock.held(_paths_of([data, *other_inputs])))
            return self._lock.workspace

        workspace = process_group().on_main(claim)
        self.folder = folder / SCRATCH
        self.shards = common_shards.get() or ShardStore(workspace / SHARDS)
        require(
            all(process_group().gather(self.folder.is_dir())),
            f"Not every node sees {folder}. Put {option('out')} on a shared disk.",
        )
        self.record(None if data is None else data.path, used)
        self.identify(kind=self.kind)
        return workspace

    def record(self, source: Path | str | None, used: Sequence[Model]) -> None:
        self._record = {"data": str(source or "tensors"), "models": {one.name: one.fingerprint() for one in used}}

    @property
    def models(self) -> list[tuple[str, str]]:
        """Their names and hashes."""
        return list(self._record.get("models", {}).items())

    def identify(self, **identity: Any) -> None:
        """Says more of what tells this job from another, and raises if the folder holds the result of another."""
        self._with_lock(lambda lock: lock.identify(identity))

    def begin(self, **identity: Any) -> None:
        """The last of the checks."""
        self.identify(**identity)
        self._with_lock(OutputLock.begin)

    def finish(
        self, summary: dict[str, Any], rows: pd.DataFrame, examples: Sequence[Example], models: Sequence[Model] = ()
    ) -> dict[str, Any]:
        """Writes the result and its report, if there is a folder. Returns the whole summary."""
        summary = {
            "format_version": FORMAT_VERSION,
            "kind": self.kind,
            **summary,
            **self._record,
            "preprocessing": {one.name: one.describe_input() for model in models for one in model.members or [model]},
            "examples": [example.captions for example in examples],
            **asdict(self._messages),
        }

        def write(lock: OutputLock) -> None:
            from epsball.results.report import write_report  # its libraries take a while to import

            assert self.folder is not None
            write_result(self.folder, summary, rows, examples)
            write_report(self.folder)
            lock.commit()

        self._with_lock(write)
        return summary

    def _with_lock(self, work: Callable[[OutputLock], None]) -> None:
        if self.folder is not None:
            process_group().on_main(lambda: None if self._lock is None else work(self._lock))


def _paths_of(inputs: Sequence[Dataset | Path | None]) -> Iterator[Path]:
    for one in inputs:
        if isinstance(one, Path):
            yield one
        elif one is not None:
            yield from filter(None, [one.path, *getattr(one.source, "paths", ())])


@contextmanager
def running(kind: str, **options: Any) -> Iterator[Job]:
    """A job with these `Settings`, apart from the caller's random state."""
    settings = Settings(**options)
    try:
        with collecting() as messages, isolated(settings.seed, pick_device(settings.device)), ExitStack() as stack:
            yield Job(kind, settings, messages, stack)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise DiskFull(
            f"The disk is full ({error.strerror}). What was finished is kept: free some space, and run this again."
        ) from error


def model_for(
    data: Dataset, model: ModelLike | Sequence[ModelLike], device: Device, queries: int | None = None
) -> Model:
    """The model as a job on this data runs it."""
    loaded = as_model(model)
    if queries is not None:
        mention_guess(loaded)
        loaded = with_limit(loaded, queries, data)
    return with_best_normalisation(loaded, data, device)


def threat_defaults(model: Model, eps: Any, norm: Any) -> tuple[Any, Any]:
    """A benchmark's model brings the threat that it is listed under."""
    listed = model.benchmark
    if listed is not None and eps is None and (norm is None or parse_threat(1, norm).norm == listed.norm):
        return listed.eps, listed.norm
    return eps, norm or "linf"
