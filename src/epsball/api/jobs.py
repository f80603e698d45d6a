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

from epsball.data.dataset import Dataset
from epsball.evaluation.normalisation import with_best_normalisation
from epsball.evaluation.settings import Settings
from epsball.models.loading.load import ModelLike, as_model
from epsball.models.model import Ensemble, Model
from epsball.results import outputs
from epsball.results.folder import FORMAT_VERSION, SCRATCH, SHARDS, OutputLock
from epsball.results.outputs import Example
from epsball.results.shards import ShardStore
from epsball.runtime.devices import Device, pick_device
from epsball.runtime.distributed import process_group
from epsball.runtime.files import CARD
from epsball.runtime.isolation import isolated
from epsball.runtime.messages import DiskFull, Messages, collecting, require

Folder = str | PathLike[str] | None

_common_shards: ContextVar[ShardStore | None] = ContextVar("shards", default=None)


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
    """Every process of a team has one. Only the leader's holds the claim on the folder."""

    def __init__(self, kind: str, messages: Messages, stack: ExitStack) -> None:
        self._kind, self._messages, self._stack = kind, messages, stack
        self.folder: Path | None = None
        """Where to write. Its contents move to the real folder when the job succeeds."""
        self.shards = ShardStore()
        self._claim: OutputLock | None = None
        self._record: dict[str, Any] = {}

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
        for model in (part for one in used for part in one.modules() if isinstance(part, Model)):
            own = model.folder is not None and model.folder.resolve() == folder.resolve()
            require(not own or not (folder / CARD).exists(), f"{folder} holds the model itself. Choose another --out.")

        def claim() -> Path:
            inputs = _paths_of([*([] if data is None else [data]), *other_inputs])
            self._claim = OutputLock(folder, inputs, overwrite, lasting, self._stack)
            return self._claim.workspace

        workspace = process_group().on_main(claim)
        self.folder, self.shards = folder / SCRATCH, _common_shards.get() or ShardStore(workspace / SHARDS)
        require(
            all(process_group().gather(self.folder.is_dir())),
            f"Not every node sees {folder}. Put --out on a shared disk.",
        )
        self.record(None if data is None else data.path, used)
        self.identify(kind=self._kind)
        return workspace

    def record(self, source: Path | None, used: Sequence[Model]) -> None:
        self._record = {"data": str(source or "tensors"), "models": {one.name: one.fingerprint() for one in used}}

    @property
    def models(self) -> list[tuple[str, str]]:
        """Their names and hashes."""
        return list(self._record.get("models", {}).items())

    def identify(self, **identity: Any) -> None:
        """Says more of what tells this job from another, and raises if the folder holds the result of another."""
        self._with_claim(lambda claim: claim.identify(identity))

    def begin(self, **identity: Any) -> None:
        """The last of the checks."""
        self.identify(**identity)
        self._with_claim(OutputLock.begin)

    def finish(
        self, summary: dict[str, Any], rows: pd.DataFrame, examples: Sequence[Example], models: Sequence[Model] = ()
    ) -> Result:
        summary = {"format_version": FORMAT_VERSION, "kind": self._kind, **summary, **self._record}
        summary["preprocessing"] = {one.name: one.describe_input() for model in models for one in _members(model)}
        summary |= {"examples": [example.captions for example in examples], **asdict(self._messages)}

        def write(claim: OutputLock) -> None:
            from epsball.results.report import write_report  # its libraries take a while to import

            assert self.folder is not None
            outputs.write_result(self.folder, summary, rows, examples)
            write_report(self.folder)
            claim.commit()

        self._with_claim(write)
        return Result(summary, rows, summary["warnings"])

    def _with_claim(self, work: Callable[[OutputLock], None]) -> None:
        if self.folder is not None:
            process_group().on_main(lambda: None if self._claim is None else work(self._claim))


def _members(model: Model) -> Sequence[Model]:
    return model.network.members if isinstance(model.network, Ensemble) else [model]


def _paths_of(inputs: Sequence[Dataset | Path]) -> Iterator[Path]:
    for one in inputs:
        if isinstance(one, Path):
            yield one
        else:
            yield from [] if one.path is None else [one.path]
            yield from getattr(one.source, "paths", ())


@contextmanager
def running(kind: str, settings: Settings) -> Iterator[Job]:
    try:
        with collecting() as messages, isolated(settings.seed, pick_device(settings.device)), ExitStack() as stack:
            yield Job(kind, messages, stack)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise DiskFull(
            f"The disk is full ({error.strerror}). What was finished is kept: free some space, and run this again."
        ) from error


@contextmanager
def sharing_shards(shards: ShardStore) -> Iterator[None]:
    """The jobs inside use one set of shards, so that none repeats another's work."""
    token = _common_shards.set(shards)
    try:
        yield
    finally:
        _common_shards.reset(token)


def model_for(data: Dataset, model: ModelLike | Sequence[ModelLike], device: Device) -> Model:
    """The model as a job on this data runs it."""
    return with_best_normalisation(as_model(model), data, device)


def several(value: Any) -> list[Any]:
    """For arguments that take one value or a list."""
    return list(value) if isinstance(value, list | tuple) else [value]
