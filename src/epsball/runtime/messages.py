"""What epsball tells its user: errors, warnings and notes."""

import difflib
import logging
import re
import warnings
from collections.abc import Iterable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field

from epsball.runtime.context import set_within

logger = logging.getLogger("epsball")

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
"""Control characters but tab and newline, those that turn text round, and a file name's undecodable bytes."""


def printable(text: str) -> str:
    """Text that a terminal or a document shows and does not obey. ESC becomes the four characters \\x1b."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    return printable(re.sub(r"\s*[\t\n]\s*", " ", text))


def _make_printable(record: logging.LogRecord) -> bool:
    record.msg = printable(record.getMessage())
    record.args = ()
    return True


logger.addFilter(_make_printable)


class EpsballError(ValueError):
    """A mistake in the input. The message names the cause and the cure."""

    def __str__(self) -> str:
        return printable(super().__str__())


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
on_command_line = ContextVar("on the command line", default=False)


def collecting() -> AbstractContextManager[Messages]:
    return set_within(_current, Messages())


def silenced(condition: bool = True) -> AbstractContextManager[bool]:
    """For trial runs whose findings are no news to the user."""
    return set_within(_silent, condition or _silent.get())


def warn(text: str) -> None:
    said = _current.get(Messages()).warnings
    if text not in said and not _silent.get():
        said.append(text)
        warnings.warn(printable(text), EpsballWarning, stacklevel=2)


def note(text: str) -> None:
    said = _current.get(Messages()).notes
    if text not in said and not _silent.get():
        said.append(text)
        logger.info(text)


def option(name: str, value: object = None, flag: str | None = None) -> str:
    """An option as this user writes it: `label_base=0` in Python, and `--label-base 0` on the command line."""
    if on_command_line.get():
        return f"--{flag or name.replace('_', '-')}" + ("" if value is None or value is True else f" {value}")
    return f"`{name}`" if value is None else f"`{name}={value!r}`"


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


def cause(error: BaseException) -> str:
    """Any error in a line or two. One that is not epsball's own is named by its type."""
    return str(error) if isinstance(error, EpsballError) else f"{type(error).__name__}: {first_line(error)}"


def some_of(names: Iterable[object], most: int = 5) -> str:
    """A list short enough for a message."""
    listed = [repr(name) for name in names]
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if len(listed) > most else "")
