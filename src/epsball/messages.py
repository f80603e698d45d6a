"""What epsball tells its user: errors, warnings and notes."""

import difflib
import logging
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

logger = logging.getLogger("epsball")


class EpsballError(ValueError):
    """A mistake in the input. The message names the cause and the cure."""


class DifferentJob(EpsballError):
    """A folder holds the result of other inputs."""


class DiskFull(EpsballError):
    """No other job can be saved either."""


class OutOfMemory(EpsballError):
    """Not even one image fits, beside whatever else is held."""


class Unavailable(EpsballError):
    """A model or data set is named correctly, and cannot be downloaded."""


class EpsballWarning(UserWarning):
    """Something that bears on how far a result can be trusted."""


@dataclass
class Messages:
    """Everything said during one job, to be stored with its result."""

    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


_current: ContextVar[Messages] = ContextVar("messages")
_silent = ContextVar("silent", default=False)


@contextmanager
def collecting() -> Iterator[Messages]:
    messages = Messages()
    token = _current.set(messages)
    try:
        yield messages
    finally:
        _current.reset(token)


@contextmanager
def silenced(condition: bool = True) -> Iterator[None]:
    """For trial runs whose findings are no news to the user."""
    token = _silent.set(condition or _silent.get())
    try:
        yield
    finally:
        _silent.reset(token)


def warn(text: str) -> None:
    said = _current.get(Messages()).warnings
    if text not in said and not _silent.get():
        said.append(text)
        warnings.warn(text, EpsballWarning, stacklevel=2)


def note(text: str) -> None:
    said = _current.get(Messages()).notes
    if text not in said and not _silent.get():
        said.append(text)
        logger.info(text)


def unknown(kind: str, name: object, choices: Iterable[str]) -> EpsballError:
    """The error for a name that is not among the choices."""
    known = list(choices)
    close = difflib.get_close_matches(str(name), known, n=1)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    listing = f" Choose from: {', '.join(known)}." if 0 < len(known) <= (12 if close else 40) else ""
    return EpsballError(f"Unknown {kind} {name!r}.{guess}{listing}")


def require(condition: bool, message: str) -> None:
    if not condition:
        raise EpsballError(message)


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def some_of(names: Iterable[object], most: int = 5) -> str:
    """A list short enough for a message."""
    listed = [repr(name) for name in names]
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if len(listed) > most else "")
