"""Making a command's flags from the options that its job declares."""

import dataclasses
import functools
from collections.abc import Callable
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer

from epsball.api.declaring import REQUIRED, Option, declared_options, several


def for_typer(command: Callable[..., None], job: Callable[..., Any] | None = None) -> Callable[..., None]:
    """The command with one parameter for each flag, as typer needs it.

    The options that `job` declares arrive in the command's `**options`, unless the command names them itself. A
    parameter that is a dataclass stands for that dataclass's fields.
    """
    flags = _declared(job) if job else {}
    groups: dict[str, Any] = {}
    for name, parameter in _parameters(command).items():
        if dataclasses.is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            flags |= _parameters(groups[name])
        elif parameter.kind != Parameter.VAR_KEYWORD:
            flags[name] = parameter

    @functools.wraps(command)
    def with_flags(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in dataclasses.fields(group)})
        command(**{name: value for name, value in values.items() if value is not None})

    vars(with_flags)["__signature__"] = Signature([one.replace(kind=Parameter.KEYWORD_ONLY) for one in flags.values()])
    with_flags.__annotations__ = {name: one.annotation for name, one in flags.items()}
    return with_flags


def _parameters(function: Callable[..., Any]) -> dict[str, Parameter]:
    return dict(signature(function).parameters) | _declared(function)


def _declared(function: Callable[..., Any]) -> dict[str, Parameter]:
    return {name: _flag(name, option) for name, option in declared_options(function).items()}


def _flag(name: str, option: Option) -> Parameter:
    kind: Any = option.written_as
    default, help_ = option.default, option.help
    if option.many:
        kind = list[kind]
        help_ += " May be repeated."
        if default is not REQUIRED:
            default = several(default) if default else None
    flag = typer.Option(f"--{option.flag or name.replace('_', '-')}", help=help_)
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, flag])
