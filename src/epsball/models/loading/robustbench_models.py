"""RobustBench's models (Croce et al., 2021), through its own package."""

import importlib.metadata
import importlib.util
import os
import re
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from epsball.core.preprocessing import Preprocessing
from epsball.models.model import Benchmark, Model
from epsball.runtime.messages import EpsballError, Unavailable, first_line, note, require, unknown

PREFIX = "robustbench:"

_BUDGETS = {
    ("cifar10", "Linf"): 8 / 255,
    ("cifar10", "L2"): 0.5,
    ("cifar100", "Linf"): 8 / 255,
    ("imagenet", "Linf"): 4 / 255,
}
"""For each leaderboard, in the order in which a name is looked for."""
_FRAMINGS = {
    "Res256Crop224": Preprocessing((224, 224), 3, 224 / 256, interpolation="bilinear"),
    "BicubicRes256Crop224": Preprocessing((224, 224), 3, 224 / 256),
    "Res224": Preprocessing((224, 224), 3, squash=True, interpolation="bilinear"),
}


def by_name(name: str) -> Model:
    """As in "robustbench:Wong2020Fast", or with any of its data set and threat model: "...:imagenet/Linf/NAME"."""
    package = utilities()
    *wanted, entry = name.removeprefix(PREFIX).split("/")
    zoo = {
        (data.value, threat.value): models
        for data, threats in package.all_models.items()
        for threat, models in threats.items()
    }
    boards = [board for board in _BUDGETS if {part.lower() for part in wanted} <= {part.lower() for part in board}]
    require(bool(boards), f"{name} names no leaderboard. They are {', '.join(map('/'.join, _BUDGETS))}.")
    having = [board for board in boards if entry in zoo[board]]
    if not having:
        raise unknown("RobustBench model", entry, {one for board in boards for one in zoo[board]})
    board = data, threat = having[0]
    if others := [f"{PREFIX}{'/'.join(other)}/{entry}" for other in having[1:]]:
        note(f"{name} is the model for {data} under {threat}. There is also {' and '.join(others)}.")
    try:
        network = package.load_model(entry, _cache_folder(), data, threat)
    except Exception as error:  # its downloader has its own types
        raise Unavailable(f"Could not load {name} into {_cache_folder()}: {first_line(error)}") from error
    model = Model(network, entry, _framing(data, zoo[board][entry]), origin=name)
    model.is_trained = True
    model.benchmark = Benchmark(f"RobustBench, {data}", threat.lower(), _BUDGETS[board], *_listed(entry, data, threat))
    return model


def utilities() -> Any:
    """`robustbench.utils`, without the package's `__init__`, which imports modules that it does not install."""
    try:
        with ExitStack() as restore:
            if "robustbench" not in sys.modules and (spec := importlib.util.find_spec("robustbench")):
                sys.modules["robustbench"] = importlib.util.module_from_spec(spec)
                restore.callback(sys.modules.pop, "robustbench")
            return importlib.import_module("robustbench.utils")
    except ImportError as error:
        raise EpsballError(f"RobustBench's models need the robustbench package: {first_line(error)}") from None


def _cache_folder() -> Path:
    """The package's own default, if that is in use here."""
    if named := os.environ.get("ROBUSTBENCH_HOME"):
        return Path(named)
    is_in_use = any(Path("models", *board).is_dir() for board in _BUDGETS)
    return Path("models") if is_in_use else Path(torch.hub.get_dir(), "robustbench")


def _framing(data: str, entry: dict[str, Any]) -> Preprocessing:
    if data != "imagenet":
        return Preprocessing((32, 32), 3)
    if (framing := entry.get("preprocessing")) == "Crop288":
        note("RobustBench cuts 288 pixels from each picture as it is. Here, pictures are first scaled to that size.")
        return Preprocessing((288, 288), 3)
    return _FRAMINGS.get(framing or "", _FRAMINGS["BicubicRes256Crop224"])


def _listed(entry: str, data: str, threat: str) -> tuple[float | None, float | None]:
    """Its clean and robust accuracy. The package has them only in the tables of its own description."""
    page = importlib.metadata.metadata("robustbench").get("Description") or ""
    for section in re.split(r"^### ", page, flags=re.MULTILINE):
        title, *tables = re.split(r"^#### ", section, flags=re.MULTILINE)
        if title.partition("\n")[0].strip().lower().replace("-", "") == data:
            table = next((one for one in tables if one.startswith(f"{threat},")), "")
            if row := re.search(rf"\*\*{re.escape(entry)}\*\*.*?>([\d.]+)%<.*?>([\d.]+)%<", table):
                return round(float(row[1]) / 100, 6), round(float(row[2]) / 100, 6)
    return None, None
