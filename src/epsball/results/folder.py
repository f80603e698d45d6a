"""The folder that a job writes: claiming it, and replacing its result without ever losing another."""

import json
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from epsball.results.ownership import FOLDERS, refuse_inputs_inside, users_files
from epsball.runtime.files import CARD, RESULT_MARKER, write_atomically
from epsball.runtime.messages import DifferentJob, EpsballError, note, require, some_of

FORMAT_VERSION = 1
SCRATCH, SHARDS = ".unfinished", "shards"
REPLACEMENT = ".replacement"
"""Where a job with `overwrite` keeps its work until it has succeeded."""

_ENTRIES = ("summary.json", "results.parquet", "report.html", *FOLDERS)
_MAY_GROW = ("models", "computation", "sources", "targets", "attacks")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system frees the lock when its process dies, so a kill leaves nothing to clean up."""
    require(not folder.is_file(), f"{folder} is a file. Give a folder as --out.")
    is_new, lock = not folder.exists(), FileLock(folder / ".lock", timeout=0)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock.acquire()
    except Timeout:
        raise EpsballError(f"Another run is writing to {folder}. Wait for it, or choose another --out.") from None
    try:
        yield
    finally:
        lock.release()
        if is_new and {path.name for path in folder.iterdir()} <= {".lock"}:
            shutil.rmtree(folder)


class Marker:
    """What a folder says of the job that wrote it."""

    def __init__(self, folder: Path, lasting: Sequence[str]) -> None:
        self.exists = (folder / RESULT_MARKER).is_file()
        self.is_damaged = False
        self.job: dict[str, Any] = {}
        try:
            self.job = read_json(folder / RESULT_MARKER) if self.exists else {}
            listed = self.job.pop("entries", [])
        except Unreadable:
            self.is_damaged, listed = True, [*_ENTRIES, *lasting]
            with suppress(Unreadable):
                self.job = {"kind": read_summary(folder).get("kind")}
        self.entries = [path.name for path in folder.glob("*") if path.name in listed]
        """The files and folders of its result."""
        self._may_grow = () if lasting else _MAY_GROW

    def differences(self, job: dict[str, Any]) -> list[str]:
        """A job with more models or attacks only adds to the earlier result. Earlier releases recorded less."""

        def is_same(name: str) -> bool:
            if name not in self.job:
                return not self.is_damaged or name in ("format_version", "kind")
            before, now = self.job[name], job[name]
            has_grown = name in self._may_grow and isinstance(before, list) and before
            return all(item in now for item in before) if has_grown else before == now

        return [name for name in job if not is_same(name)]


class OutputLock:
    """A job's hold on its folder. It writes into `SCRATCH`, whose contents replace the result only on `commit`.

    A result of the same job is replaced, one of another job needs `overwrite`, and other files are never touched.
    The shards and the `lasting` files are written in the `workspace` as the job goes, to carry on from.
    """

    def __init__(
        self, folder: Path, inputs: Iterable[Path], overwrite: bool, lasting: Sequence[str], stack: ExitStack
    ) -> None:
        self._folder, self._overwrite, self._lasting = folder, overwrite, lasting
        self._scratch = folder / SCRATCH
        refuse_inputs_inside(folder, (*_ENTRIES, *lasting, SHARDS, SCRATCH, REPLACEMENT), inputs)
        stack.enter_context(locked(folder))
        self._result = Marker(folder, lasting)
        foreign = [name for name in (*_ENTRIES, *lasting) if (folder / name).exists()]
        foreign = [name for name in foreign if name not in self._result.entries]
        foreign += [SHARDS] if any((folder / SHARDS).glob("*")) and not self._result.exists else []
        require(
            not foreign, f"{folder} holds {some_of(foreign)}, which is no result of epsball's. Choose another --out."
        )
        carries_on_replacing = (folder / REPLACEMENT).is_dir() and not self._result.entries
        self.workspace = folder / REPLACEMENT if overwrite or carries_on_replacing else folder
        self._unfinished = Marker(self.workspace, lasting)
        self._job: dict[str, Any] = {"format_version": FORMAT_VERSION}
        self._begun = False
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._scratch.mkdir()
        self.workspace.mkdir(exist_ok=True)
        stack.callback(self._tidy)
        for place in {folder, self.workspace}:  # so that a folder of data around this one never takes it for images
            if not (place / RESULT_MARKER).exists():
                write_atomically(place / RESULT_MARKER, self._marker([]))

    def identify(self, identity: dict[str, Any]) -> None:
        """Adds to what tells this job from another. Raises if a result would be lost unasked."""
        self._job |= json.loads(json.dumps(identity))
        earlier = self._unfinished
        at_stake = set(earlier.entries) - {CARD}  # a card alone is a run that finished no epoch
        if (changed := earlier.differences(self._job)) and at_stake and not self._overwrite:
            cause = f"its {RESULT_MARKER} is damaged" if earlier.is_damaged else f"it differs in: {', '.join(changed)}"
            raise DifferentJob(
                f"{self._folder} holds a different job's result ({cause}). Choose another --out, or give --overwrite."
            )

    def begin(self) -> None:
        """The checks are over, and from here on finished work is kept whatever happens."""
        self._begun = True
        if "summary.json" in self._result.entries:
            note(f"This run replaces the result in {self._folder} when it has finished.")
        if not self._lasting:
            return
        kept = self._unfinished.entries
        if self._unfinished.differences(self._job):
            self._set_aside(self.workspace, kept)
            kept = []
        write_atomically(self.workspace / RESULT_MARKER, self._marker([*kept, *self._lasting]))

    def commit(self) -> None:
        """After the marker has been written, it takes only renames, for which no disk space is needed."""
        folder, scratch = self._folder, self._scratch
        replaced = [name for name in self._result.entries if name in _ENTRIES]
        self._carry_over([path for path in users_files(folder) if path.parts[0] in replaced])
        arriving = [scratch / name for name in _ENTRIES if (scratch / name).exists()]
        # A trained model outlives another kind of job that is told to overwrite its report.
        models = [name for name in (*self._result.entries, *self._lasting) if name not in _ENTRIES]
        write_atomically(scratch / RESULT_MARKER, self._marker([*models, *(path.name for path in arriving)]))
        if self.workspace != folder:
            staged = [SHARDS, *reversed(self._lasting)]  # the first lasting file can make the others again
            replaced += staged
            arriving = [*(self.workspace / name for name in staged if (self.workspace / name).exists()), *arriving]
        self._set_aside(folder, replaced)
        for path in (scratch / RESULT_MARKER, *arriving):
            path.replace(folder / path.name)
        if self.workspace != folder:
            self._set_aside(folder, [REPLACEMENT])

    def _carry_over(self, paths: Sequence[Path]) -> None:
        """Files that the user has put among the result's. They are copied, so that a kill loses none."""
        for path in paths:
            if not (kept := self._scratch / path).exists():
                kept.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(self._folder / path, kept, follow_symlinks=False)
        if paths:
            note(f"Files in {self._folder} that are not epsball's were kept: {some_of(map(str, paths), 3)}.")

    def _set_aside(self, place: Path, names: Sequence[str]) -> None:
        for name in names:
            if (place / name).exists():
                (place / name).rename(self._scratch / f"replaced-{int(place == self._folder)}-{name}")

    def _marker(self, entries: Sequence[str]) -> bytes:
        return json.dumps(self._job | {"entries": list(dict.fromkeys(entries))}, indent=1).encode()

    def _tidy(self) -> None:
        shutil.rmtree(self._scratch)
        if self._begun:
            return
        if not self._unfinished.exists:
            made = SHARDS if self.workspace == self._folder else REPLACEMENT
            shutil.rmtree(self._folder / made, ignore_errors=True)
        if not self._result.exists:
            (self._folder / RESULT_MARKER).unlink(missing_ok=True)


class Unreadable(EpsballError):
    """A file of epsball's is missing or damaged."""


def read_json(path: Path) -> dict[str, Any]:
    try:
        stored: dict[str, Any] = json.loads(path.read_bytes())
        newer = stored["format_version"] > FORMAT_VERSION
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Unreadable(f"{path.parent} holds no readable {path.name} from epsball.") from error
    require(not newer, f"{path.parent} was written by a newer epsball. Upgrade it.")
    return stored


def read_summary(folder: Path) -> dict[str, Any]:
    return read_json(folder / "summary.json")
