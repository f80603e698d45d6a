"""A rough time for each cell, from its arithmetic and this machine's matrix rate. Nothing is downloaded or run."""

import math
import time
from contextlib import suppress
from functools import cache

import torch
from torch.utils.flop_counter import FlopCounterMode

from epsball.attacks.attack import Attack
from epsball.generation.sampling import SAMPLERS
from epsball.models.loading.load import is_from_a_library
from epsball.runtime.devices import Device, pick_device, pick_dtype
from epsball.runtime.messages import silenced
from epsball.study.cells import Cell, Named
from epsball.study.checking import attacks_of
from epsball.study.resources import Resources, load_entry
from epsball.study.schema import ModelEntry
from epsball.training.recipes import DEFAULT, parse_recipe

_SHARE_OF_PEAK = 0.35
_UNKNOWN_FLOPS = 4e9
_GENERATOR_FLOPS = 8e9
_SUITE_FORWARDS = {"fast": 400, "autoattack": 5000}
_VERDICT_FORWARDS = 2
_SECONDS_TO_START = 2


class Estimator:
    def __init__(self, cells: list[Cell], resources: Resources, device: Device) -> None:
        self._cells, self._resources = {f"@{cell.folder}": cell for cell in cells}, resources
        self._rate = _SHARE_OF_PEAK * _matrix_rate(pick_device(device))

    def seconds(self, cell: Cell, images: int) -> float:
        """A gradient counts as two forward passes, and a training step as three."""
        options = cell.options
        source = sum(map(self._flops, cell.named("model", "sources")))
        if cell.kind == "generate":
            flops = (
                images * _GENERATOR_FLOPS * options.get("steps", SAMPLERS[options.get("sampler", "dpm-solver")].steps)
            )
        elif cell.kind == "train":
            phases = parse_recipe(options.get("recipe", DEFAULT))
            epochs = [phase.epochs or options.get("epochs", 10) for phase in phases]
            each = [3 + 2 * (phase.search.steps if phase.search else 0) for phase in phases]
            checks = 25 * options.get("validation", min(images // 10, 1000)) * sum(epochs)
            tests = _SUITE_FORWARDS["fast"] * options.get("test_limit", 1000)
            flops = source * (images * sum(map(math.prod, zip(epochs, each, strict=True))) + checks + tests)
        elif cell.kind == "evaluate":
            budgets = sum(eps != "0" for eps in options.get("eps", [None]))
            flops = source * images * (_VERDICT_FORWARDS + budgets * _SUITE_FORWARDS[options.get("suite", "fast")])
        elif cell.kind == "heads":
            flops = source * min(max(images, 1024), 20_000) * 2
        else:
            attacks, targets = attacks_of(cell), sum(map(self._flops, cell.named("targets", "model")))
            verdicts = _VERDICT_FORWARDS * (1 + len(attacks) * len(cell.named("model", "sources")))
            flops = images * (source * sum(map(_forwards, attacks)) + targets * verdicts)
        return float(_SECONDS_TO_START + flops / self._rate)

    def _flops(self, named: Named) -> float:
        return sum(
            self._flops(self._cells[member].options["model"])
            if member in self._cells
            else _flops(entry.model, entry.size)
            for member, entry in self._resources.entries(named)
        )


def _forwards(attack: Attack) -> float:
    per_step = getattr(attack.search, "readings", 1) * math.prod(view.copies for view in attack.objective.views)
    passes = attack.passes or attack.search.steps * per_step * attack.restarts * max(attack.rivals, 1)
    return passes * (2 if attack.search.needs_gradients else 1)


@cache
def _flops(name: str | None, size: str | None) -> float:
    """Of one forward pass, counted on a model that has shapes and no values."""
    if not name:
        return 0
    with suppress(Exception), silenced(), torch.device("meta"), torch.no_grad():  # not every model runs on shapes
        if is_from_a_library(name):
            model = load_entry(ModelEntry(model=name, size=size, fresh=True))
            with FlopCounterMode(display=False) as counter:
                model(torch.empty(1, model.preprocessing.channels or 3, *(model.size or (224, 224))))
            return float(counter.get_total_flops())
    return _UNKNOWN_FLOPS


def _matrix_rate(device: torch.device) -> float:
    side, best = 1024 if device.type == "cpu" else 8192, math.inf
    matrix = torch.ones(side, side, device=device, dtype=pick_dtype("auto", device))
    for _ in range(4):
        started = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        best = min(best, time.perf_counter() - started)
    return 2 * side**3 / best
