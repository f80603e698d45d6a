"""The folder that a job writes: claiming it, and replacing its result without ever losing another."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from epsball.files import CARD, RESULT_MARKER, write_atomically
from epsball.messages import DifferentJob, EpsballError, note, require, some_of

FORMAT_VERSION = 1
SCRATCH, SHARDS = ".unfinished", "shards"

_ENTRIES = ("summary.json", "results.parquet", "report.html", "tables", "gallery", "images", "clean", "heads")
_MAY_GROW = ("models", "behaviour", "sources", "targets", "attacks")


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


class Claim:
    """A job's hold on its folder. It writes into `scratch`, whose contents replace the result only on `commit`.

    A result of the same job is replaced, one of another job needs `overwrite`, and other files are never touched.
    The `lasting` files are written in place by the job, and are kept for it if it is the same one.
    """

    def __init__(
        self, folder: Path, source: Path | None, overwrite: bool, lasting: Sequence[str], stack: ExitStack
    ) -> None:
        self._folder, self._overwrite, self._lasting, self._scratch = folder, overwrite, lasting, folder / SCRATCH
        entries = (*_ENTRIES, *lasting)
        if source is not None:
            source, place = source.resolve(), folder.resolve()
            inside = source == place or any(source.is_relative_to(place / name) for name in (*entries, SHARDS, SCRATCH))
            require(not inside, f"Results in {folder} would mix with or replace the input. Choose another --out.")
        stack.enter_context(locked(folder))
        self._earlier = read_json(folder / RESULT_MARKER) if (folder / RESULT_MARKER).is_file() else {}
        listed = self._earlier.pop("entries", [])
        self._owned = [path.name for path in folder.iterdir() if path.name in listed]
        foreign = [name for name in entries if (folder / name).exists() and name not in self._owned]
        foreign += [SHARDS] if any((folder / SHARDS).glob("*")) and not self._earlier else []
        require(
            not foreign, f"{folder} holds {some_of(foreign)}, which is no result of epsball's. Choose another --out."
        )
        self._job: dict[str, Any] = {"format_version": FORMAT_VERSION}
        self._begun = False
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._scratch.mkdir()
        stack.callback(self._tidy)
        if not self._earlier:  # so that a folder of data around this one never takes it for images
            self._mark([])

    def identify(self, identity: dict[str, Any]) -> None:
        """Adds to what tells this job from another. Raises if the folder's result would be lost unasked."""
        self._job |= json.loads(json.dumps(identity))
        at_stake = set(self._owned) - {CARD}  # a card alone is a run that finished no epoch
        if (changed := self._changed()) and at_stake and not self._overwrite:
            raise DifferentJob(
                f"{self._folder} holds a different job's result (it differs in: {', '.join(changed)}). Choose another "
                "--out, or give --overwrite."
            )

    def begin(self) -> None:
        """The checks are over, and from here on finished work is kept whatever happens."""
        self._begun = True
        if "summary.json" in self._owned:
            note(f"This run replaces the result in {self._folder}.")
        if self._lasting and self._changed():
            self._set_aside(self._owned)
            self._mark(self._lasting)

    def commit(self) -> None:
        written = [name for name in _ENTRIES if (self._scratch / name).exists()]
        # A trained model outlives another kind of job that is told to overwrite its report.
        kept = [name for name in dict.fromkeys([*self._owned, *self._lasting]) if name not in _ENTRIES]
        write_atomically(marker := self._scratch / RESULT_MARKER, self._marker([*kept, *written]))
        self._set_aside([name for name in self._owned if name in _ENTRIES])  # only renames from here: no disk is needed
        for name in (marker.name, *written):
            (self._scratch / name).replace(self._folder / name)

    def _changed(self) -> list[str]:
        """A job with more models or attacks only adds to the earlier result."""

        def same(name: str) -> bool:
            before, now = self._earlier.get(name), self._job[name]
            grown = name in _MAY_GROW and not self._lasting and isinstance(before, list)
            return all(item in now for item in before) if grown and before else before == now

        return [name for name in self._job if not same(name)]

    def _set_aside(self, names: Sequence[str]) -> None:
        for name in names:
            if (self._folder / name).exists():
                (self._folder / name).rename(self._scratch / f"replaced-{name}")

    def _marker(self, entries: Sequence[str]) -> bytes:
        return json.dumps(self._job | {"entries": entries}, indent=1).encode()

    def _mark(self, entries: Sequence[str]) -> None:
        write_atomically(self._folder / RESULT_MARKER, self._marker(entries))

    def _tidy(self) -> None:
        shutil.rmtree(self._scratch)
        if not self._begun and not self._earlier:
            shutil.rmtree(self._folder / SHARDS, ignore_errors=True)
            (self._folder / RESULT_MARKER).unlink(missing_ok=True)


def read_json(path: Path) -> dict[str, Any]:
    try:
        stored: dict[str, Any] = json.loads(path.read_bytes())
        newer = stored["format_version"] > FORMAT_VERSION
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise EpsballError(f"{path.parent} holds no readable {path.name} from epsball.") from error
    require(not newer, f"{path.parent} was written by a newer epsball. Upgrade it.")
    return stored


def read_summary(folder: Path) -> dict[str, Any]:
    return read_json(folder / "summary.json")
