"""The notation that attacks, threats and recipes share: names joined by `+`, each with options in brackets."""

import dataclasses
import math
import numbers
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

from epsball.runtime.messages import EpsballError, require, unknown
from epsball.runtime.user_files import built_from

Amount = float | str
"""A number, or text such as "8/255"."""

FILE_PART = re.compile(r"(?:^|\+)\s*([^+()]+\.py):(\w+)(\([^()]*\))?")
"""A term from the user's own file, as in "mim+parts.py:Blur(radius=2)", with the `+` before it if there is one."""

_IN_FILE = r"[^+()]+\.py:\w+"
_LARGEST = 10**7


def spelled(text: str) -> str:
    """The text in lower case and without spaces, apart from the names of files and of what they define."""
    pieces = re.split(f"({_IN_FILE})", text)
    return "".join(piece.strip() if odd % 2 else "".join(piece.lower().split()) for odd, piece in enumerate(pieces))


def terms(text: str, example: str) -> list[tuple[str, dict[str, str]]]:
    """Each name with its options."""
    found = []
    for term in text.split("+"):
        match = re.fullmatch(rf"([\w-]+|{_IN_FILE})(?:\(((?:\w+=[^,=()]+(?:,|(?=\))))*)\))?", term)
        if match is None:
            raise EpsballError(f"Cannot read {text!r}. Write it like {example!r}.")
        found.append((match[1], dict(re.findall(r"(\w+)=([^,]+)", match[2] or ""))))
    return found


def from_file[T](term: str, home: Path | None, build: Callable[[Any], T]) -> T:
    """What `build` makes of "file.py:Name". This runs the file."""
    file, _, name = term.rpartition(":")
    return built_from((home or Path()) / Path(file).expanduser(), name, build)  # type: ignore[no-any-return]


def parse_amount(amount: Amount, name: str) -> float:
    try:
        numerator, slash, denominator = str(amount).partition("/")
        value = float(numerator) / (float(denominator) if slash else 1.0)
    except (ValueError, ZeroDivisionError):
        value = math.nan
    require(0 <= value < math.inf, f"{name} must be a number from 0 up, such as 0.03 or 8/255, not {amount!r}.")
    return float(amount) if isinstance(amount, numbers.Real) else value


def options_of(part: Any) -> dict[str, type]:
    """The settings of a search or part that a string can give, with their types."""
    fields = dataclasses.fields(part) if dataclasses.is_dataclass(part) else ()
    kinds: dict[str, Any] = {item.name: (get_args(item.type) or (item.type,))[0] for item in fields}
    return {name: kind for name, kind in kinds.items() if kind in (int, float, bool, str)}


def configured[T](part: T, name: str, options: dict[str, str]) -> T:
    kinds = options_of(part)
    for key in options:
        if key not in kinds:
            raise unknown(f"option of {name}", key, kinds)
    values = {key: _parse_option(text, kinds[key], f"{name}'s {key}") for key, text in options.items()}
    return dataclasses.replace(part, **values) if values else part  # type: ignore[type-var]


def _parse_option(text: str, kind: type, name: str) -> Any:
    if kind is str:
        return text
    if kind is bool:
        require(text in ("true", "false"), f"{name} is true or false, not {text!r}.")
        return text == "true"
    number = parse_amount(text, name)
    require(kind is float or number.is_integer(), f"{name} is a whole number, not {text}.")
    require(number <= _LARGEST, f"{name} can be at most {_LARGEST:,}, not {text[:20]}.")
    return kind(number)


def within[T](interval: str, default: T, kw_only: Any = dataclasses.MISSING) -> T:
    """A field of a `Bounded` dataclass, whose value is None or lies in an interval such as "(0, 1]"."""
    return dataclasses.field(default=default, kw_only=kw_only, metadata={"interval": interval})


class Bounded:
    """A dataclass that checks the fields that it has declared with `within`."""

    def __post_init__(self) -> None:
        for name, item in getattr(self, "__dataclass_fields__", {}).items():
            if (interval := item.metadata.get("interval")) and (value := getattr(self, name)) is not None:
                low, high = map(float, interval[1:-1].split(","))
                on_closed_end = (value, interval[0]) == (low, "[") or (value, interval[-1]) == (high, "]")
                message = f"{type(self).__name__}'s {name} must lie in {interval}, not {value}."
                require(low < value < high or on_closed_end, message)
