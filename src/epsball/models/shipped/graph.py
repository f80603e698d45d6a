"""A network as a list of torch calls, which is run without generating any code."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from epsball.models.intercepting import Call, leaves


@dataclass(frozen=True)
class Name:
    """Stands for the input, a constant, or a result of an earlier step."""

    text: str


INPUT = Name("the input")


@dataclass(frozen=True)
class Step:
    call: Call
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[Name, ...]


class Graph(nn.Module):
    """Its constants are frozen parameters, which is what the tuned path looks for."""

    def __init__(self, steps: Sequence[Step], constants: Mapping[Name, Tensor], output: Name) -> None:
        super().__init__()
        self.constants = nn.ParameterList(nn.Parameter(one, requires_grad=False) for one in constants.values())
        self._constant_names = tuple(constants)
        self._steps = tuple(steps)
        self._output = output
        last_use = {name: index for index, step in enumerate(steps) for name in _names_in(step) if name != output}
        self._spent = [
            {name for name in _names_in(step) if last_use.get(name) == index} for index, step in enumerate(steps)
        ]

    def forward(self, images: Tensor) -> Any:
        values: dict[Name, Any] = dict(zip(self._constant_names, self.constants._parameters.values(), strict=True))
        values[INPUT] = images
        for step, spent in zip(self._steps, self._spent, strict=True):
            result = step.call(*_filled(step.args, values), **_filled(step.kwargs, values))
            values.update(zip(step.results, leaves(result), strict=False))
            for name in spent:
                del values[name]
        return values[self._output]


def _names_in(step: Step) -> list[Name]:
    return [leaf for leaf in leaves((step.args, step.kwargs)) if isinstance(leaf, Name)]


def _filled(value: Any, values: Mapping[Name, Any]) -> Any:
    if isinstance(value, Name):
        return values[value]
    if isinstance(value, dict):
        return {key: _filled(item, values) for key, item in value.items()}
    return type(value)(_filled(item, values) for item in value) if isinstance(value, list | tuple) else value
