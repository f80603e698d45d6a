"""The notation that attacks and recipes share: names joined by `+`, each with options in brackets."""

import dataclasses
import re
from typing import Any, TypeVar, get_args

from epsball.core.threats import parse_amount
from epsball.runtime.messages import EpsballError, require, unknown

T = TypeVar("T")

_LARGEST = 10**7


def terms(text: str, example: str) -> list[tuple[str, dict[str, str]]]:
    found = []
    for term in text.split("+"):
        match = re.fullmatch(r"([\w-]+)(?:\(((?:\w+=[^,=()]+(?:,|(?=\))))*)\))?", term)
        if match is None:
            raise EpsballError(f"Cannot read {text!r}. Write it like {example!r}.")
        found.append((match[1], dict(re.findall(r"(\w+)=([^,]+)", match[2] or ""))))
    return found


def options_of(part: Any) -> dict[str, type]:
    """The settings of a search or part that a string can give, with their types."""
    fields = dataclasses.fields(part) if dataclasses.is_dataclass(part) else ()
    kinds: dict[str, Any] = {item.name: (get_args(item.type) or (item.type,))[0] for item in fields}
    return {name: kind for name, kind in kinds.items() if kind in (int, float, bool, str)}


def configured(part: T, name: str, options: dict[str, str]) -> T:
    kinds = options_of(part)
    values: dict[str, Any] = {}
    for key, text in options.items():
        if key not in kinds:
            raise unknown(f"option of {name}", key, kinds)
        if kinds[key] is bool:
            require(text in ("true", "false"), f"{name}'s {key} is true or false, not {text!r}.")
            values[key] = text == "true"
        elif kinds[key] is str:
            values[key] = text
        else:
            number = parse_amount(text, f"{name}'s {key}")
            require(kinds[key] is float or number.is_integer(), f"{name}'s {key} is a whole number, not {text}.")
            require(number <= _LARGEST, f"{name}'s {key} can be at most {_LARGEST:,}, not {text[:20]}.")
            values[key] = kinds[key](number)
    return dataclasses.replace(part, **values) if values else part  # type: ignore[type-var]
