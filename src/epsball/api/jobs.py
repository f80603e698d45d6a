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

from epsball import outputs, store
from epsball.evaluation.gallery import Example
from epsball.evaluation.settings import Settings
from epsball.files import CARD
from epsball.messages import DiskFull, Messages, collecting, require
from epsball.models.model import Model
from epsball.models.runtime import isolated, pick_device
from epsball.shards import Shards
from epsball.team import team

Folder = str | PathLike[str] | None

_common_shards: ContextVar[Shards | None] = ContextVar("shards", default=None)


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
        self.shards = Shards()
        self._claim: store.Claim | None = None
        self._record: dict[str, Any] = {}

    def write_to(
        self, out: Folder, overwrite: bool, source: Path | None, used: Sequence[Model], lasting: Sequence[str] = ()
    ) -> Path | None:
        """Claims the output folder, if there is one, and returns it.

        `lasting` names the files that the job writes there as it goes, to carry on from after an interruption.
        """
        if out is None:
            return None
        folder = Path(out).expanduser()
        for model in used:
            own = model.folder is not None and model.folder.resolve() == folder.resolve()
            require(not own or not (folder / CARD).exists(), f"{folder} holds the model itself. Choose another --out.")

        def claim() -> None:
            self._claim = store.Claim(folder, source, overwrite, lasting, self._stack)

        team().lead(claim)
        self.folder, self.shards = folder / store.SCRATCH, _common_shards.get() or Shards(folder / store.SHARDS)
        require(all(team().gather(self.folder.is_dir())), f"Not every node sees {folder}. Put --out on a shared disk.")
        self.record(source, used)
        self.identify(kind=self._kind)
        return folder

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
        self._with_claim(store.Claim.begin)

    def finish(self, summary: dict[str, Any], rows: pd.DataFrame, examples: Sequence[Example]) -> Result:
        summary = {"format_version": store.FORMAT_VERSION, "kind": self._kind, **summary, **self._record}
        summary |= {"examples": [example.captions for example in examples], **asdict(self._messages)}

        def write(claim: store.Claim) -> None:
            from epsball.report import write_report  # its libraries take a while to import

            assert self.folder is not None
            outputs.write_result(self.folder, summary, rows, examples)
            write_report(self.folder)
            claim.commit()

        self._with_claim(write)
        return Result(summary, rows, summary["warnings"])

    def _with_claim(self, work: Callable[[store.Claim], None]) -> None:
        if self.folder is not None:
            team().lead(lambda: None if self._claim is None else work(self._claim))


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
def sharing_shards(shards: Shards) -> Iterator[None]:
    """The jobs inside use one set of shards, so that none repeats another's work."""
    token = _common_shards.set(shards)
    try:
        yield
    finally:
        _common_shards.reset(token)


def several(value: Any) -> list[Any]:
    """For arguments that take one value or a list."""
    return list(value) if isinstance(value, list | tuple) else [value]
