"""Expanding a study's steps into cells: one job each, in an order in which each comes after those that it uses."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from itertools import product
from typing import Any

from epsball.api.declaring import several
from epsball.api.transfer_job import with_paper_attacks
from epsball.core.hashing import digest
from epsball.runtime.messages import EpsballError, require, unknown
from epsball.study.schema import DATA_KEYS, MODEL_KEYS, OPTIONS, Step, Study

MOST_CELLS = 10_000

_REFERENCE = re.compile(r"(?:^|(?<=\+))@([\w.-]+)(?:/([^+]+))?")
_MADE_BY = {"heads": "heads"} | dict.fromkeys(MODEL_KEYS, "train") | dict.fromkeys(DATA_KEYS, "generate")
_ATTACK_KEYS = {"attack": "attack", "transfer": "attacks"}
"""These cells name their attack even if it is the default one."""
_MAY_GROW = {"transfer": ("sources", "targets", "attacks")}
"""More of these only add to a cell's result, so it keeps its folder."""


@dataclass(frozen=True)
class Named:
    """An option's value. In `text`, a reference to another cell is "@" and that cell's folder."""

    text: str
    name: str
    label: str
    """Shorter, for the rows of a table."""


@dataclass(frozen=True)
class Cell:
    kind: str
    step: str
    seed: int
    varied: dict[str, str]
    """What tells it from the step's other cells."""
    options: dict[str, Any]
    """Models, data and heads are `Named`."""

    @property
    def name(self) -> str:
        return " ".join([self.step, *self.varied.values()])

    @property
    def folder(self) -> str:
        """Named after the cell's settings, so that an edited study never writes over an earlier cell."""
        may_grow = _MAY_GROW.get(self.kind, ())
        settings = {key: texts(value) for key, value in sorted(self.options.items()) if key not in may_grow}
        swept = {key: value for key, value in self.varied.items() if key not in self.options}
        return f"cells/{self.step}/{digest(self.kind, settings, swept)[:10]}-seed{self.seed}"

    @property
    def attacks(self) -> list[str]:
        return several(self.options.get("attack", self.options.get("attacks", [])))

    def value(self, key: str) -> Any:
        """What the cell gives for an option of its job, or else that option's default."""
        return self.options.get(key, OPTIONS[self.kind][key].default)

    def named(self, *keys: str) -> list[Named]:
        return [one for key in keys for one in several(self.options.get(key, []))]

    def describe(self) -> dict[str, Any]:
        """For a summary."""
        described = {"kind": self.kind, "step": self.step, "seed": self.seed, "varied": self.varied}
        if self.kind != "transfer":
            return described
        models = {key: [one.name for one in self.named(key)] for key in ("sources", "targets")}
        return described | models | {"attacks": self.attacks}


def texts(value: Any) -> Any:
    return [texts(one) for one in value] if isinstance(value, list) else getattr(value, "text", value)


@contextmanager
def inside(kind: str, step: str, key: str | None = None) -> Iterator[None]:
    """Makes an error say where in the file it arose."""
    try:
        yield
    except EpsballError as error:
        raise type(error)(f"In [[{kind}]] {step!r}{f', key {key!r}' if key else ''}: {error}") from None


def expand(study: Study) -> list[Cell]:
    steps: dict[str, tuple[str, Step]] = {}
    for kind, step in study.steps():
        require(step.name.lower() not in map(str.lower, steps), f"Two steps are called {step.name!r}.")
        steps[step.name] = (kind, step)
    needs = {name: _needs(kind, step, steps) for name, (kind, step) in steps.items()}
    try:
        order = list(TopologicalSorter(needs).static_order())
    except CycleError as error:
        raise EpsballError(f"These steps use each other's results: {', '.join(error.args[1])}.") from None
    cells: dict[str, list[Cell]] = {}
    for name in order:
        kind, step = steps[name]
        with inside(kind, name):
            cells[name] = _cells(kind, step, step.seeds or study.seeds, cells)
    return [cell for made in cells.values() for cell in made]


def _needs(kind: str, step: Step, steps: dict[str, tuple[str, Step]]) -> set[str]:
    needed = set()
    for key, values in step.options().items():
        for name, _ in (found for value in values if key in _MADE_BY for found in _REFERENCE.findall(value)):
            with inside(kind, step.name, key):
                fitting = [other for other, (other_kind, _) in steps.items() if other_kind == _MADE_BY[key]]
                if name not in fitting:
                    raise unknown(f"[[{_MADE_BY[key]}]] step", name, fitting)
            needed.add(name)
    return needed


def _cells(kind: str, step: Step, seeds: list[int], earlier: dict[str, list[Cell]]) -> list[Cell]:
    made: list[Cell] = []
    room = MOST_CELLS - sum(map(len, earlier.values()))
    options = step.options()
    if attack_key := _ATTACK_KEYS.get(kind):
        options.setdefault(attack_key, [OPTIONS[kind][attack_key].default])
    for name in step.sweep:
        require(f"{{{name}}}" in repr(options), f"No option has a {{{name}}} for the sweep to fill in.")
    points = len(set(seeds)) * math.prod(map(len, step.sweep.values()))
    for seed, *point in product(dict.fromkeys(seeds), *step.sweep.values()):
        swept = dict(zip(step.sweep, point, strict=True))
        choices = {key: _choices(key, values, swept, seed, earlier) for key, values in options.items()}
        grid = {key: values for key, values in choices.items() if not OPTIONS[kind][key].many}
        count = points * math.prod(map(len, grid.values()))
        require(count <= room, f"Its {count:,} cells take the study past the limit of {MOST_CELLS:,}. Split it up.")
        for values in product(*grid.values()):
            chosen = dict(zip(grid, values, strict=True))
            varied = {key: str(getattr(value, "label", value)) for key, value in chosen.items() if len(grid[key]) > 1}
            varied = dict(sorted(varied.items(), key=lambda item: item[0] != "model"))
            made.append(Cell(kind, step.name, seed, varied | swept, choices | chosen))
    return made


def _choices(
    key: str, values: list[Any], swept: dict[str, str], seed: int, earlier: dict[str, list[Cell]]
) -> list[Any]:
    def fill(match: re.Match[str]) -> str:
        if match[1] not in swept:
            raise unknown("name in the sweep", match[1], swept)
        return swept[match[1]]

    filled = [re.sub(r"\{(\w+)\}", fill, value) if isinstance(value, str) else value for value in values]
    if key == "attacks":
        filled = with_paper_attacks(filled)
    if key in _MADE_BY:
        filled = [one for value in filled for one in _resolved(value, seed, earlier, alone=len(values) == 1)]
    return list(dict.fromkeys(filled))


def _resolved(value: str, seed: int, earlier: dict[str, list[Cell]], alone: bool) -> Iterator[Named]:
    """ "@step" stands for each of that step's cells, and "@step/text" for those with that text among their labels."""
    choices = []
    for name, wanted in _REFERENCE.findall(value):
        nearest_seed = seed if any(cell.seed == seed for cell in earlier[name]) else earlier[name][0].seed
        cells = [cell for cell in earlier[name] if cell.seed == nearest_seed]
        labels = dict.fromkeys(label for cell in cells for label in cell.varied.values())
        if wanted and wanted not in labels:
            raise unknown(f"cell of {name}", wanted, labels)
        choices.append([cell for cell in cells if not wanted or wanted in cell.varied.values()])
    require(math.prod(map(len, choices)) <= MOST_CELLS, f"{value!r} stands for more than {MOST_CELLS:,} models.")

    def joined(parts: list[str]) -> str:
        return "".join(plain + part for plain, part in zip(_REFERENCE.split(value)[::3], [*parts, ""], strict=True))

    for cells_ in product(*choices):
        name = joined([cell.name for cell in cells_])
        label = joined([" ".join(cell.varied.values()) or cell.step for cell in cells_]) if alone else name
        yield Named(joined([f"@{cell.folder}" for cell in cells_]), name, label)
