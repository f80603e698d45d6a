"""A rough time for each cell, from its arithmetic and this machine's matrix rate. Nothing is downloaded or run."""

import math
import timeit
from contextlib import suppress
from functools import cache

import torch
from torch.utils.flop_counter import FlopCounterMode

from epsball.api.declaring import several
from epsball.attacks.attack import Attack
from epsball.generation.samplers import SAMPLERS
from epsball.models.loading.load import is_from_a_library
from epsball.runtime.devices import Device, pick_device, pick_dtype
from epsball.runtime.messages import silenced
from epsball.study.cells import Cell, Named
from epsball.study.checking import attacks_of
from epsball.study.resources import Resources, load_entry
from epsball.study.schema import ModelEntry
from epsball.training.plan import EPOCHS
from epsball.training.recipes import parse_recipe

_SHARE_OF_PEAK = 0.35
_UNKNOWN_FLOPS = 4e9
_GENERATOR_FLOPS = 8e9
_SUITE_FORWARDS = {"fast": 400, "thorough": 1500, "autoattack": 5000}
_VERDICT_FORWARDS = 2
_SECONDS_TO_START = 2


class Estimator:
    def __init__(self, cells: list[Cell], resources: Resources, device: Device) -> None:
        self._cells = {f"@{cell.folder}": cell for cell in cells}
        self._resources = resources
        self._rate = _SHARE_OF_PEAK * _matrix_rate(pick_device(device))

    def seconds(self, cell: Cell, images: int) -> float:
        if cell.kind == "generate":
            sampler = SAMPLERS[cell.value("sampler") or "dpm-solver"]
            flops = images * _GENERATOR_FLOPS * (cell.value("steps") or sampler.steps) * sampler.passes_per_step
        else:
            flops = sum(map(self._flops, cell.named("model", "sources"))) * _source_forwards(cell, images)
        if cell.kind in ("attack", "transfer"):
            verdicts = _VERDICT_FORWARDS * (1 + len(cell.attacks) * len(cell.named("model", "sources")))
            flops += sum(map(self._flops, cell.named("targets", "model"))) * images * verdicts
        return float(_SECONDS_TO_START + flops / self._rate)

    def _flops(self, named: Named) -> float:
        return sum(
            self._flops(self._cells[member].options["model"])
            if member in self._cells
            else _flops(entry.model, entry.size)
            for member, entry in self._resources.entries(named)
        )


def _source_forwards(cell: Cell, images: int) -> float:
    """Passes through the model that is attacked or trained. A gradient counts as two, and a training step as three."""
    attacking = sum(map(_forwards, attacks_of(cell)))
    if cell.kind == "heads":
        return min(max(images, 1024), 20_000) * 2
    if cell.kind == "evaluate":
        budgets = sum(eps != "0" for eps in several(cell.value("eps")))
        return images * (_VERDICT_FORWARDS + budgets * (_SUITE_FORWARDS[cell.value("suite")] + attacking))
    if cell.kind != "train":
        return images * attacking
    validating = 25 * (cell.value("validation") or min(images // 10, 1000))
    epochs = cell.value("epochs") or EPOCHS
    training = sum(
        (phase.epochs or epochs) * (images * (3 + 2 * (phase.search.steps if phase.search else 0)) + validating)
        for phase in parse_recipe(cell.value("recipe"))
    )
    return float(training + _SUITE_FORWARDS["fast"] * cell.value("test_limit"))


def _forwards(attack: Attack) -> float:
    per_step = getattr(attack.search, "evaluations_per_step", 1) * math.prod(
        view.copies for view in attack.objective.views
    )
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
    side = 1024 if device.type == "cpu" else 8192
    matrix = torch.ones(side, side, device=device, dtype=pick_dtype("auto", device))
    return 2 * side**3 / min(timeit.repeat(lambda: float((matrix @ matrix)[0, 0]), number=1, repeat=4))
