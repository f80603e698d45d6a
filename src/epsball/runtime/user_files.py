"""Taking a model or an attack's part from the user's own Python file, and remembering which files they have named."""

import getpass
import hashlib
import importlib.util
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

from epsball.runtime.messages import EpsballError, cause, unknown

_named: set[Path] = set()
"""The records of this process, which stand even if no folder can be written."""
_neighbours: dict[str, tuple[Path, bytes]] = {}
"""The modules that users' files have imported from beside themselves, with the place and hash of each."""


class NotNamed(EpsballError):
    """A file was about to run that the user has not named with these contents. The message is its path."""


def built_from(path: Path, name: str, build: Callable[[Any], Any], named: bool = True) -> Any:
    """Runs the file, and gives `build` what it defines under this name.

    Unless the user has `named` it just now, it and each neighbour that it imports must be as they were when they did.
    """
    module_name = f"epsball_user_{path.stem}"
    loader: Any = _FromSource(module_name, str(path))  # the stubs still ask for a method that Python has dropped
    spec = importlib.util.spec_from_file_location(module_name, path, loader=loader)
    if not path.is_file() or spec is None or spec.loader is None:
        raise EpsballError(f"There is no Python file at {path}.")
    named = named and all(finder.named for finder in sys.meta_path if isinstance(finder, _Imports))
    try:
        with _Imports(path, name, named).watched():
            module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            if not hasattr(module, name):
                own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == spec.name]
                raise unknown(f"name in {path.name}", name, own)
            return build(getattr(module, name))
    except EpsballError:
        raise
    except Exception as error:
        raise EpsballError(f"{path}:{name} failed with {cause(error)}") from error


class _FromSource(SourceFileLoader):
    """Cached bytecode need not match the source that was checked."""

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


class _Imports:
    """Sees each module that a user's file imports from outside Python's own path, before that module runs."""

    def __init__(self, path: Path, name: str, named: bool) -> None:
        self.named = named
        self._path = path
        self._folder = path.resolve().parent
        self._identity = name.encode() + _contents(path)
        self._installed = {Path(entry).resolve() for entry in sys.path} - {self._folder}

    @contextmanager
    def watched(self) -> Iterator[None]:
        self._admit("", self._path)
        self._forget_stale_neighbours()
        if self.named:
            self._admit_those_imported_earlier()
        sys.path.insert(0, str(self._folder))
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            sys.path.remove(str(self._folder))

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path)
        if spec is None or not self._is_neighbour(spec):
            return None
        if spec.origin is not None:  # a package with no __init__.py has nothing to run
            self._admit(name, _place(spec))
        if isinstance(spec.loader, SourceFileLoader):
            spec.loader = _FromSource(name, str(spec.origin))
        if "." not in name or name.partition(".")[0] in _neighbours:
            _neighbours[name] = _place(spec), _contents(_place(spec))
        return spec

    def _is_neighbour(self, spec: ModuleSpec) -> bool:
        root = _place(spec).parent
        is_package_file = spec.origin is not None and spec.submodule_search_locations is not None
        for _ in range(spec.name.count(".") + is_package_file):
            root = root.parent
        # A library that is installed for editing is off the path too, but its package was not found through here.
        ours = "." not in spec.name or spec.name.partition(".")[0] in _neighbours
        return root == self._folder or (ours and root.resolve() not in self._installed)

    def _forget_stale_neighbours(self) -> None:
        """Python would hand out the cached module, though it has been edited, or is another folder's of that name."""
        for name, (place, contents) in _neighbours.items():
            here = None if "." in name else PathFinder.find_spec(name, [str(self._folder)])
            if _contents(place) != contents or (here is not None and _place(here) != place):
                while _neighbours:
                    sys.modules.pop(_neighbours.popitem()[0], None)
                return

    def _admit_those_imported_earlier(self) -> None:
        """The file may import them as well, and find_spec will not hear of it."""
        for module in list(sys.modules.values()):
            spec = getattr(module, "__dict__", {}).get("__spec__")
            if isinstance(spec, ModuleSpec) and spec.has_location:
                nearby = str(spec.origin).startswith(str(self._folder)) and self._is_neighbour(spec)
                if nearby or spec.name in _neighbours:
                    self._admit(spec.name, _place(spec))

    def _admit(self, module: str, path: Path) -> None:
        """Records a file that the user has named, or checks that it is on record."""
        contents = _contents(path) or os.urandom(32)  # what cannot be read, as in a zip file, never matches
        key = hashlib.sha256(self._identity + contents + module.encode()).hexdigest()
        records = [folder / key for folder in _record_folders()]
        if any(record in _named or _is_own(record) for record in records):
            return
        if not self.named:
            raise NotNamed(str(path))
        _named.add(records[0])
        for record in records:
            with suppress(OSError):
                record.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                record.touch()
                return


def _place(spec: ModuleSpec) -> Path:
    return Path(spec.origin or next(iter(spec.submodule_search_locations or ()), ""))


def _contents(path: Path) -> bytes:
    """A hash, or nothing for what is no file."""
    return hashlib.sha256(path.read_bytes()).digest() if path.is_file() else b""


def _record_folders() -> list[Path]:
    """The second is for a home that cannot be written."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
    return [Path(state, "epsball", "named"), Path(tempfile.gettempdir(), f"epsball-named-{user}")]


def _is_own(record: Path) -> bool:
    """Another user's record, in a shared folder, does not count."""
    try:
        owners = {record.lstat().st_uid, record.parent.lstat().st_uid}
    except OSError:
        return False
    return not hasattr(os, "getuid") or owners == {os.getuid()}
