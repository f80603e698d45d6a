"""How an option is declared, once, for Python, the command line and study files.

It is a parameter of a job's function, with an `Option` in its annotation:

    def job(model: ModelArgument, images: Any, *, rounds: Annotated[int, Option("How often.", ge=1)] = 3): ...

That gives `rounds=`, `--rounds` and the key `rounds` the same default, check and help. A parameter with no `Option` is
for Python alone.
"""

import functools
import inspect
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, get_args

from epsball.runtime.messages import EpsballError, option, unknown

REQUIRED = inspect.Parameter.empty
_PLAIN_TYPES = {annotation: kind for kind in (bool, int, float) for annotation in (kind, kind | None)}
_COMPARISONS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}


@dataclass(frozen=True)
class Option:
    help: str
    choices: tuple[str, ...] = ()
    ge: float | None = None
    gt: float | None = None
    le: float | None = None
    lt: float | None = None
    many: bool = False
    """It takes several values: its flag may be repeated, and a study's cell takes its list whole."""
    flag: str | None = None
    """Its name on the command line, if that is not the parameter's."""
    key: str | None = None
    """Its name in a study, if that is not the parameter's."""
    written_as: type = str
    """How a command line or a study gives one value. For bool, int and float, it comes from the signature."""
    default: Any = REQUIRED
    """It comes from the signature. Give it here only for a parameter that cannot have one, because of its position."""

    @property
    def bounds(self) -> dict[str, Any]:
        return {name: limit for name in _COMPARISONS if (limit := getattr(self, name)) is not None}

    def check(self, name: str, value: Any) -> None:
        if self.choices and value not in self.choices:
            raise unknown(name, value, self.choices)
        if not all(getattr(operator, comparison)(value, limit) for comparison, limit in self.bounds.items()):
            allowed = " and ".join(f"{_COMPARISONS[comparison]} {limit}" for comparison, limit in self.bounds.items())
            raise EpsballError(f"{option(name, flag=self.flag)} must be {allowed}, not {value}.")


@functools.cache
def declared_options(function: Callable[..., Any]) -> dict[str, Option]:
    """By the names of their parameters, in order."""
    options = {}
    for name, parameter in inspect.signature(inspect.unwrap(function)).parameters.items():
        match get_args(parameter.annotation):
            case (python_type, Option() as declared):
                written_as = _PLAIN_TYPES.get(python_type, declared.written_as)
                default = declared.default if parameter.default is REQUIRED else parameter.default
                options[name] = replace(declared, written_as=written_as, default=default)
    return options


def with_checked_options[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Checks the declared options at each call. For `help()`, it moves them from the signature to the docstring."""
    options = declared_options(function)
    signature = inspect.signature(function)

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        for name, value in [*zip(signature.parameters, args, strict=False), *kwargs.items()]:
            if name in options and value is not None:
                options[name].check(name, value)
        return function(*args, **kwargs)

    listing = "".join(f"\n    {name}: {declared.help}" for name, declared in options.items())
    checked.__doc__ = f"{inspect.getdoc(function)}\n\nOptions:{listing}"
    plain = [_with_plain_type(one) if name in options else one for name, one in signature.parameters.items()]
    vars(checked)["__signature__"] = signature.replace(parameters=plain)
    return checked


def _with_plain_type(parameter: inspect.Parameter) -> inspect.Parameter:
    python_type = get_args(parameter.annotation)[0]
    return parameter.replace(annotation=getattr(python_type, "__forward_arg__", python_type))


def several(value: Any) -> list[Any]:
    """For options that take one value or a list."""
    return list(value) if isinstance(value, list | tuple) else [value]
