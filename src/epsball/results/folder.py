"""The folder that a job writes: claiming it, and replacing its result without ever losing another."""

import json
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from epsball.results.ownership import FOLDERS, refuse_inputs_inside, users_files
from epsball.runtime.files import CARD, RESULT_MARKER, Unreadable, read_stored, write_atomically
from epsball.runtime.messages import DifferentJob, EpsballError, note, option, require, some_of

FORMAT_VERSION = 1
SHARDS = "shards"
SCRATCH = ".unfinished"
"""Where a result is written, to be moved into place when it is whole."""
REPLACEMENT = ".replacement"
"""Where a job with `overwrite` keeps its work until it has succeeded."""

_ENTRIES = ("summary.json", "results.parquet", "report.html", *FOLDERS)
"""The files and folders that any result may have."""
_MAY_GROW = ("models", "computation", "sources", "targets", "attacks")
"""A job with more of these only adds to the earlier result, unless that is a trained model."""


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system frees the lock when its process dies, so a kill leaves nothing to clean up."""
    require(not folder.is_file(), f"{folder} is a file. Give a folder as {option('out')}.")
    is_new = not folder.exists()
    lock = FileLock(folder / ".lock", timeout=0)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock.acquire()
    except Timeout:
        raise EpsballError(
            f"Another run is writing to {folder}. Wait for it, or choose another {option('out')}."
        ) from None
    try:
        yield
    finally:
        lock.release()
        if is_new and {path.name for path in folder.iterdir()} <= {".lock"}:
            shutil.rmtree(folder)


@dataclass(frozen=True)
class Marker:
    """What a folder says of the job that wrote it."""

    job: dict[str, Any]
    """What tells that job from another."""
    entries: list[str]
    """The files and folders of its result that are there."""
    exists: bool
    is_damaged: bool = False

    @classmethod
    def read(cls, folder: Path, lasting: Sequence[str]) -> "Marker":
        """With a damaged marker, whatever has the name of a result's file counts as one."""

        def present(names: Sequence[str]) -> list[str]:
            return [path.name for path in folder.glob("*") if path.name in names]

        if not (folder / RESULT_MARKER).is_file():
            return cls({}, [], exists=False)
        with suppress(Unreadable):
            job = read_stored(folder / RESULT_MARKER, FORMAT_VERSION)
            return cls(job, present(job.pop("entries", [])), exists=True)
        job = {}
        with suppress(Unreadable):
            job["kind"] = read_summary(folder).get("kind")
        return cls(job, present([*_ENTRIES, *lasting]), exists=True, is_damaged=True)

    def differences(self, job: dict[str, Any], may_grow: Sequence[str] = ()) -> list[str]:
        """The keys in which another job differs from this one."""

        def is_same(key: str) -> bool:
            if key not in self.job:  # earlier releases recorded less
                return not self.is_damaged or key in ("format_version", "kind")
            before = self.job[key]
            if key in may_grow and isinstance(before, list) and before:
                return all(item in job[key] for item in before)
            return bool(before == job[key])

        return [key for key in job if not is_same(key)]


class OutputLock:
    """A job's hold on its folder. The job calls `identify` as it learns its inputs, then `begin`, then `commit`.

    A result of the same job is replaced, one of another job needs `overwrite`, and other files are never touched.
    The result is written in `SCRATCH`, and moves into the folder on `commit`. The shards and the `lasting` files, such
    as a model's weights, are written in the `workspace` as the job goes, to carry on from.
    """

    def __init__(self, folder: Path, overwrite: bool, lasting: Sequence[str]) -> None:
        self._folder = folder
        self._overwrite = overwrite
        self._lasting = lasting
        self._scratch = folder / SCRATCH
        self._job: dict[str, Any] = {"format_version": FORMAT_VERSION}
        self._begun = False

    @contextmanager
    def held(self, inputs: Iterable[Path]) -> Iterator[None]:
        """Locks the folder and prepares it. A job that stops before `begin` leaves it as it was."""
        folder = self._folder
        refuse_inputs_inside(folder, (*_ENTRIES, *self._lasting, SHARDS, SCRATCH, REPLACEMENT), inputs)
        with locked(folder):
            self._result = Marker.read(folder, self._lasting)
            self._refuse_foreign_files()
            carries_on_replacing = (folder / REPLACEMENT).is_dir() and not self._result.entries
            self.workspace = folder / REPLACEMENT if self._overwrite or carries_on_replacing else folder
            self._earlier_work = Marker.read(self.workspace, self._lasting)
            shutil.rmtree(self._scratch, ignore_errors=True)
            self._scratch.mkdir()
            self.workspace.mkdir(exist_ok=True)
            try:
                for place in {folder, self.workspace}:  # so that a data folder around this one never reads its images
                    if not (place / RESULT_MARKER).exists():
                        self._write_marker(place, entries=[])
                yield
            finally:
                self._tidy()

    def identify(self, identity: dict[str, Any]) -> None:
        """Adds to what tells this job from another. Raises if a result would be lost unasked."""
        self._job |= json.loads(json.dumps(identity))
        earlier = self._earlier_work
        changed = earlier.differences(self._job, may_grow=() if self._lasting else _MAY_GROW)
        at_stake = set(earlier.entries) - {CARD}  # a card alone is a run that finished no epoch
        if changed and at_stake and not self._overwrite:
            cause = f"its {RESULT_MARKER} is damaged" if earlier.is_damaged else f"it differs in: {', '.join(changed)}"
            raise DifferentJob(
                f"{self._folder} holds a different job's result ({cause}). "
                f"Choose another {option('out')}, or give {option('overwrite', True)}."
            )

    def begin(self) -> None:
        """The checks are over, and from here on finished work is kept whatever happens."""
        self._begun = True
        if "summary.json" in self._result.entries:
            note(f"This run replaces the result in {self._folder} when it has finished.")
        if self._lasting:
            kept = self._earlier_work.entries
            if self._earlier_work.differences(self._job):
                self._set_aside(self.workspace, kept)
                kept = []
            self._write_marker(self.workspace, [*kept, *self._lasting])

    def commit(self) -> None:
        """After the marker has been written, it takes only renames, for which no disk space is needed."""
        replaced = [name for name in self._result.entries if name in _ENTRIES]
        self._carry_over([path for path in users_files(self._folder) if path.parts[0] in replaced])
        arriving = _existing(self._scratch, _ENTRIES)
        # A trained model outlives another kind of job that is told to overwrite its report.
        models = [name for name in (*self._result.entries, *self._lasting) if name not in _ENTRIES]
        self._write_marker(self._scratch, [*models, *(path.name for path in arriving)])
        is_replacement = self.workspace != self._folder
        # The first lasting file can make the others again, so it leaves and arrives after them.
        staged = [SHARDS, *reversed(self._lasting)] if is_replacement else []
        self._set_aside(self._folder, replaced + staged)
        for path in (self._scratch / RESULT_MARKER, *_existing(self.workspace, staged), *arriving):
            path.replace(self._folder / path.name)
        if is_replacement:
            self._set_aside(self._folder, [REPLACEMENT])

    def _refuse_foreign_files(self) -> None:
        """Those that have the names of a result's files, and that no marker accounts for."""
        taken = _existing(self._folder, (*_ENTRIES, *self._lasting))
        foreign = [path.name for path in taken if path.name not in self._result.entries]
        if any((self._folder / SHARDS).glob("*")) and not self._result.exists:
            foreign.append(SHARDS)
        require(
            not foreign,
            f"{self._folder} holds {some_of(foreign)}, which is no result of epsball's. "
            f"Choose another {option('out')}.",
        )

    def _carry_over(self, paths: Sequence[Path]) -> None:
        """Files that the user has put among the result's. They are copied, so that a kill loses none."""
        for path in paths:
            if not (kept := self._scratch / path).exists():
                kept.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(self._folder / path, kept, follow_symlinks=False)
        if paths:
            note(f"Files in {self._folder} that are not epsball's were kept: {some_of(map(str, paths), 3)}.")

    def _set_aside(self, place: Path, names: Sequence[str]) -> None:
        """Into the scratch folder, which is deleted when the job ends."""
        for path in _existing(place, names):
            path.rename(self._scratch / f"replaced-{int(place == self._folder)}-{path.name}")

    def _write_marker(self, place: Path, entries: Sequence[str]) -> None:
        marker = self._job | {"entries": list(dict.fromkeys(entries))}
        write_atomically(place / RESULT_MARKER, json.dumps(marker, indent=1).encode())

    def _tidy(self) -> None:
        shutil.rmtree(self._scratch)
        if self._begun:
            return
        if not self._earlier_work.exists:
            made = SHARDS if self.workspace == self._folder else REPLACEMENT
            shutil.rmtree(self._folder / made, ignore_errors=True)
        if not self._result.exists:
            (self._folder / RESULT_MARKER).unlink(missing_ok=True)


def _existing(folder: Path, names: Sequence[str]) -> list[Path]:
    return [folder / name for name in names if (folder / name).exists()]


def read_summary(folder: Path) -> dict[str, Any]:
    return read_stored(folder / "summary.json", FORMAT_VERSION)
