"""From a study file and the caller's changes to checked cells, and the dry run that lists them."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from epsball.api.jobs import running
from epsball.results.folder import FORMAT_VERSION
from epsball.runtime.devices import Device
from epsball.runtime.distributed import process_group
from epsball.runtime.messages import option, require, unknown, warn
from epsball.study.cells import Cell, expand
from epsball.study.checking import check, count_images
from epsball.study.estimate import Estimator
from epsball.study.reading import read_study
from epsball.study.resources import Resources
from epsball.study.schema import MODEL_KEYS, OPTIONS, DataEntry, ModelEntry, Study

StudyName = str | os.PathLike[str]

_ASSUMED_IMAGES = 1000
_ASSUMED_TRAINING_IMAGES = 50_000


def dry_run(study: StudyName, *, device: Device = None, **changes: Any) -> dict[str, Any]:
    """Checks a study, and lists its cells with a rough time for each. It takes the `changes` of `run`."""
    with running("study", device=device):
        loaded, cells, resources = prepare(study, Path(), **changes)
        counts = count_images(cells, resources, strict=False)
        estimator = Estimator(cells, resources, device)
        listed = [_planned(cell, counts[cell.folder], resources, estimator) for cell in cells]
        totals = {key: sum(cell[key] for cell in listed) for key in ("images", "seconds")}
        return {"format_version": FORMAT_VERSION, "kind": "plan", "title": loaded.title, "cells": listed, **totals}


def _planned(cell: Cell, images: int | str, resources: Resources, estimator: Estimator) -> dict[str, Any]:
    if isinstance(images, str):  # why their number is not known
        warn(images)
        images = cell.options.get("limit", _ASSUMED_TRAINING_IMAGES if cell.kind == "train" else _ASSUMED_IMAGES)
    entries = [entry for named in cell.named(*MODEL_KEYS) for _, entry in resources.entries(named)]
    return cell.describe() | {
        "images": images,
        "seconds": round(estimator.seconds(cell, int(images)) / process_group().size, 1),
        "needs": [entry.needs for entry in entries if not entry.model],
    }


def prepare(
    name: StudyName,
    out: Path,
    *,
    data: Mapping[str, str] | None = None,
    models: Mapping[str, str] | None = None,
    seeds: list[int] | None = None,
    limit: int | None = None,
    steps: int | None = None,
    epochs: int | None = None,
) -> tuple[Study, list[Cell], Resources]:
    study, home = read_study(name)
    data, models = data or {}, models or {}
    for kind, given, entries in (("data", data, study.data), ("model", models, study.models)):
        if strangers := [key for key in given if key not in entries]:
            raise unknown(f"{kind} name", strangers[0], entries)
    study.data |= {key: DataEntry(path=str(path)) for key, path in data.items()}
    study.models |= {key: ModelEntry(model=str(model)) for key, model in models.items()}
    study.seeds = seeds or study.seeds
    for key, value in {"limit": limit, "steps": steps, "epochs": epochs}.items():
        require(value is None or value >= 1, f"{option(key)} must be at least 1, not {value}.")
    for kind, step in study.steps():
        _shorten(kind, step, limit, steps, epochs)
    cells = expand(study)
    resources = Resources(study, home, out, given={*data.values(), *models.values()})
    check(study, cells, resources)
    return study, cells, resources


def _shorten(kind: str, step: Any, limit: int | None, steps: int | None, epochs: int | None) -> None:
    """For a trial."""
    for key in ("count", "limit", "test_limit"):
        if limit and key in OPTIONS[kind]:
            counts = getattr(step, key) or [OPTIONS[kind][key].default or limit]
            setattr(step, key, [min(count, limit) for count in counts])
    if limit and kind == "train":
        step.validation = None
    if steps and (kind == "train" or (kind in ("attack", "transfer") and not step.passes)):
        step.steps = [steps]
    if epochs and kind == "train":
        step.epochs = [epochs]
