"""Running a study's cells in turn, and gathering their results."""

import os
import shutil
import traceback
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

import pandas as pd

from epsball.api.jobs import Result, running, sharing_shards
from epsball.evaluation.settings import Settings
from epsball.models.loading.names import python_file
from epsball.results.folder import FORMAT_VERSION, SCRATCH, read_summary
from epsball.results.shards import ShardStore
from epsball.runtime.devices import Device
from epsball.runtime.distributed import process_group
from epsball.runtime.messages import (
    DifferentJob,
    DiskFull,
    EpsballError,
    Unavailable,
    cause,
    logger,
    require,
    unknown,
    warn,
)
from epsball.study.cells import Cell, expand
from epsball.study.checking import check, count_images
from epsball.study.estimate import Estimator
from epsball.study.jobs import run_cell
from epsball.study.reading import read_study
from epsball.study.resources import Resources
from epsball.study.schema import (
    MODEL_KEYS,
    AttackingStep,
    DataEntry,
    DataStep,
    Generate,
    ModelEntry,
    Step,
    Study,
    Train,
)

StudyName = str | os.PathLike[str]

_ASSUMED_IMAGES = 1000
_ASSUMED_TRAINING_IMAGES = 50_000


def dry_run(study: StudyName, *, device: Device = None, **changes: Any) -> dict[str, Any]:
    """Checks a study, and lists its cells with a rough time for each. It takes the `changes` of `run`."""
    with running("study", Settings(device=device)):
        loaded, cells, resources = _prepared(study, Path(), **changes)
        counts, estimator = count_images(cells, resources, strict=False), Estimator(cells, resources, device)
        listed: list[dict[str, Any]] = []
        for cell in cells:
            entries = [entry for one in cell.named(*MODEL_KEYS) for _, entry in resources.entries(one)]
            images, needs = counts[cell.folder], [entry.needs for entry in entries if not entry.model]
            if isinstance(images, str):
                warn(images)
                images = cell.options.get(
                    "limit", _ASSUMED_TRAINING_IMAGES if cell.kind == "train" else _ASSUMED_IMAGES
                )
            seconds = round(estimator.seconds(cell, int(images)) / process_group().size, 1)
            listed.append(_described(cell) | {"images": images, "seconds": seconds, "needs": needs})
        summary: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "kind": "plan",
            "title": loaded.title,
            "cells": listed,
        }
        return summary | {key: sum(cell[key] for cell in listed) for key in ("images", "seconds")}


def run(study: StudyName, out: str | os.PathLike[str], *, device: Device = None, **changes: Any) -> Result:
    """Runs a study file or a bundled study. Running it again does only what is missing.

    `data` and `models` map names in the study to other paths and models. `limit` caps every step's images, and `steps`,
    `epochs` and `seeds` replace the study's. A cell that cannot be run is recorded with its reason.
    """
    folder = Path(out).expanduser()
    with running("study", Settings(device=device)) as job:
        loaded, cells, resources = _prepared(study, folder, **changes)
        count_images(cells, resources, strict=True)
        housekeeping = _try_own_code(cells, resources)
        job.write_to(folder, False, None, [])
        job.begin()
        records, tables = [], []
        with sharing_shards(job.shards):
            for number, cell in enumerate(cells, 1):
                logger.info(f"Cell {number} of {len(cells)}: {cell.name}, seed {cell.seed}")
                record, rows = _attempt(cell, resources, folder, job.shards, device, housekeeping)
                records.append(record)
                if rows is not None:
                    tables.append(rows.assign(step=cell.step, cell=cell.folder, seed=cell.seed))
        steps = [
            {"kind": kind, **step.model_dump(include={"name", "title", "about", "pictures", "published"})}
            | {"swept": list(step.sweep)}
            for kind, step in loaded.steps()
        ]
        housekeeping += process_group().on_main(lambda: _keep_earlier_report(folder, records))
        process_group().on_main(lambda: _copy_pictures(folder, steps, records))
        rows = pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()
        images = max(record.get("summary", {}).get("images", 0) for record in records)
        summary = {"title": loaded.title, "about": loaded.about, "images": images, "steps": steps, "cells": records}
        return job.finish(summary | {"housekeeping": housekeeping}, rows, [])


def _prepared(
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
    for kind, given, entries in (("data", data, study.data), ("model", models, study.models)):
        for key in given or {}:
            if key not in entries:
                raise unknown(f"{kind} name", key, entries)
    resources = Resources(study, home, out, given={*(data or {}).values(), *(models or {}).values()})
    study.data |= {key: DataEntry(path=str(path)) for key, path in (data or {}).items()}
    study.models |= {key: ModelEntry(model=str(model)) for key, model in (models or {}).items()}
    study.seeds = seeds or study.seeds
    for option, value in {"limit": limit, "steps": steps, "epochs": epochs}.items():
        require(value is None or value >= 1, f"--{option} must be at least 1, not {value}.")
    for _, step in study.steps():
        _shorten(step, limit, steps, epochs)
    cells = expand(study)
    check(study, cells, resources)
    return study, cells, resources


def _shorten(step: Step, limit: int | None, steps: int | None, epochs: int | None) -> None:
    if limit and isinstance(step, Generate):
        step.count = [min(count_, limit) for count_ in step.count]
    if limit and isinstance(step, DataStep):
        step.limit = [min(one, limit) for one in step.limit or [limit]]
    if steps and (isinstance(step, Train) or (isinstance(step, AttackingStep) and not step.passes)):
        step.steps = [steps]
    if isinstance(step, Train):
        step.epochs = [epochs] if epochs else step.epochs
        if limit:
            step.test_limit, step.validation = [min(one, limit) for one in step.test_limit or [1000]], None


def _described(cell: Cell) -> dict[str, Any]:
    planned: dict[str, Any] = {}
    if cell.kind == "transfer":
        planned = {key: [one.name for one in cell.named(key)] for key in ("sources", "targets")}
        planned["attacks"] = cell.options["attacks"]
    return {"kind": cell.kind, "step": cell.step, "seed": cell.seed, "varied": cell.varied, **planned}


def _said(warning: str) -> list[str]:
    """Gives a warning about the run and not about a figure. The study lists these, so that tables leave them out."""
    warn(warning)
    return [warning]


def _stops_the_study(error: BaseException) -> bool:
    """A full disk would fail every cell, and the other processes of a team may not have met this error."""
    return isinstance(error, DiskFull) or (process_group().size > 1 and not isinstance(error, Unavailable))


def _try_own_code(cells: list[Cell], resources: Resources) -> list[str]:
    """News of a mistake in the user's own code should not wait for its cell. Returns the warnings."""
    said, failed = [], set()
    for cell in cells:
        for named in (one for one in cell.named(*MODEL_KEYS) if one not in failed):
            if not all(python_file(entry.model or "") for _, entry in resources.entries(named)):
                continue
            try:
                resources.model(named, cell.seed)
            except (Exception, SystemExit) as error:
                if _stops_the_study(error):
                    raise
                failed.add(named)
                said += _said(f"{named.name} does not load, so its cells will fail: {cause(error)}")
    return said


def _attempt(
    cell: Cell, resources: Resources, out: Path, shards: ShardStore, device: Device, housekeeping: list[str]
) -> tuple[dict[str, Any], pd.DataFrame | None]:
    """Whatever one cell raises, the others run."""
    record, absent = _described(cell) | {"folder": cell.folder}, dict[str, str]()
    resources.next_cell()
    try:
        try:
            summary, rows = run_cell(cell, resources, out / cell.folder, shards, device, absent)
        except DifferentJob:
            kept = process_group().on_main(lambda: shutil.move(out / cell.folder, _new_archive(out) / cell.step))
            housekeeping += _said(f"The inputs of {cell.name} have changed. Its earlier result is now in {kept}.")
            summary, rows = run_cell(cell, resources, out / cell.folder, shards, device, absent)
    except (Exception, SystemExit) as error:
        if _stops_the_study(error):
            raise
        logger.debug(traceback.format_exc())
        resources.missing[f"@{cell.folder}"] = f"{cell.name} was not run."
        warn(f"{cell.name} was not run: {cause(error)}")
        status = "unavailable" if isinstance(error, Unavailable) else "failed"
        return record | {"status": status, "reason": cause(error), "absent": absent}, None
    for name, reason in absent.items():
        warn(f"{name} is not available. {reason}")
    return record | {"status": "done", "absent": absent, "summary": summary}, rows


def _new_archive(out: Path) -> Path:
    folder = next(path for number in count(1) if not (path := out / "earlier" / str(number)).exists())
    folder.mkdir(parents=True)
    return folder


def _keep_earlier_report(out: Path, records: list[dict[str, Any]]) -> list[str]:
    """If the folder's report has, or may have, a figure that the new one will not. Returns the warnings."""

    def results(cells: list[dict[str, Any]]) -> set[str]:
        summaries = [(cell["folder"], cell["summary"]) for cell in cells if "summary" in cell]
        return {
            repr((folder, [part.get(key) for key in ("source", "attack", "target", "images", "fooled", "robust")]))
            for folder, summary in summaries
            for part in summary.get("cells", [summary])
        }

    if not (out / "summary.json").exists():
        return []
    try:
        if results(read_summary(out)["cells"]) <= results(records):
            return []
        reason = "The study has changed."
    except (EpsballError, KeyError, TypeError):
        reason = "The study's summary.json was damaged, and has been made again."
    archive = _new_archive(out)
    for name in ("summary.json", "results.parquet", "report.html"):
        if (out / name).exists():
            shutil.copy(out / name, archive)
    return _said(f"{reason} Its earlier report is now in {archive}.")


def _copy_pictures(out: Path, steps: list[dict[str, Any]], records: list[dict[str, Any]]) -> None:
    shown = {step["name"] for step in steps if step["pictures"]}
    for number, record in enumerate(records):
        cell, gallery = out / record["folder"], out / SCRATCH / "gallery" / str(number)
        for picture in (*cell.glob("gallery/*.png"), *cell.glob("samples.png")) if record["step"] in shown else ():
            gallery.mkdir(parents=True, exist_ok=True)
            shutil.copy(picture, gallery)
