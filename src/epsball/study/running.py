"""Running a study's cells in turn, and gathering their results."""

import os
import shutil
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from epsball.api.jobs import common_shards, running
from epsball.api.results import Result
from epsball.models.loading.names import python_file
from epsball.results.folder import SCRATCH
from epsball.results.shards import ShardStore
from epsball.runtime.context import set_within
from epsball.runtime.devices import Device
from epsball.runtime.distributed import process_group
from epsball.runtime.messages import DifferentJob, DiskFull, Unavailable, cause, logger, warn
from epsball.study.archive import keep_earlier_report, new_archive
from epsball.study.cells import Cell
from epsball.study.checking import count_images
from epsball.study.jobs import run_cell
from epsball.study.planning import StudyName, prepare
from epsball.study.resources import Resources
from epsball.study.schema import MODEL_KEYS

_REPORTED = {"name", "title", "about", "pictures", "published"}


def run(study: StudyName, out: str | os.PathLike[str], *, device: Device = None, **changes: Any) -> Result:
    """Runs a study file or a bundled study. Running it again does only what is missing.

    `data` and `models` map names in the study to other paths and models. `limit` caps every step's images, and `steps`,
    `epochs` and `seeds` replace the study's. A cell that cannot be run is recorded with its reason.
    """
    folder = Path(out).expanduser()
    with running("study", device=device) as job:
        loaded, cells, resources = prepare(study, folder, **changes)
        count_images(cells, resources, strict=True)
        runner = _CellRunner(resources, folder, device)
        runner.try_own_code(cells)

        job.write_to(folder, overwrite=False, data=None, used=[])
        job.begin()
        with set_within(common_shards, job.shards):
            records: list[dict[str, Any]] = []
            for number, cell in enumerate(cells, 1):
                logger.info(f"Cell {number} of {len(cells)}: {cell.name}, seed {cell.seed}")
                records.append(cell.describe() | {"folder": cell.folder} | runner.attempt(cell, job.shards))

        steps = [
            {"kind": kind, **step.model_dump(include=_REPORTED), "swept": list(step.sweep)}
            for kind, step in loaded.steps()
        ]
        if moved := process_group().on_main(lambda: keep_earlier_report(folder, records)):
            runner.warn(moved)
        process_group().on_main(lambda: _copy_pictures(folder, steps, records))
        rows = pd.concat(runner.tables or [pd.DataFrame()], ignore_index=True)
        summary = {
            "title": loaded.title,
            "about": loaded.about,
            "images": max(record.get("summary", {}).get("images", 0) for record in records),
            "steps": steps,
            "cells": records,
            "housekeeping": runner.housekeeping,
        }
        return Result.of(job.finish(summary, rows, []), rows)


@dataclass
class _CellRunner:
    resources: Resources
    out: Path
    device: Device
    tables: list[pd.DataFrame] = field(default_factory=list)
    """The per-image results of the cells that have any."""
    housekeeping: list[str] = field(default_factory=list)
    """The warnings about the run and not about a figure, which the study's tables leave out."""

    def warn(self, text: str) -> None:
        warn(text)
        self.housekeeping.append(text)

    def try_own_code(self, cells: list[Cell]) -> None:
        """News of a mistake in the user's own code should not wait for its cell."""
        failed = set()
        for named, seed in ((named, cell.seed) for cell in cells for named in cell.named(*MODEL_KEYS)):
            if named in failed or not all(python_file(one.model or "") for _, one in self.resources.entries(named)):
                continue
            try:
                self.resources.model(named, seed)
            except (Exception, SystemExit) as error:
                if _stops_the_study(error):
                    raise
                failed.add(named)
                self.warn(f"{named.name} does not load, so its cells will fail: {cause(error)}")

    def attempt(self, cell: Cell, shards: ShardStore) -> dict[str, Any]:
        """What became of the cell. Whatever one raises, the others run."""
        folder = self.out / cell.folder
        absent: dict[str, str] = {}
        self.resources.next_cell()
        try:
            try:
                summary, rows = run_cell(cell, self.resources, folder, shards, self.device, absent)
            except DifferentJob:
                kept = process_group().on_main(lambda: shutil.move(folder, new_archive(self.out) / cell.step))
                self.warn(f"The inputs of {cell.name} have changed. Its earlier result is now in {kept}.")
                summary, rows = run_cell(cell, self.resources, folder, shards, self.device, absent)
        except (Exception, SystemExit) as error:
            if _stops_the_study(error):
                raise
            logger.debug(traceback.format_exc())
            self.resources.missing[f"@{cell.folder}"] = f"{cell.name} was not run."
            warn(f"{cell.name} was not run: {cause(error)}")
            status = "unavailable" if isinstance(error, Unavailable) else "failed"
            return {"status": status, "reason": cause(error), "absent": absent}
        for name, reason in absent.items():
            warn(f"{name} is not available. {reason}")
        if rows is not None:
            self.tables.append(rows.assign(step=cell.step, cell=cell.folder, seed=cell.seed))
        return {"status": "done", "absent": absent, "summary": summary}


def _stops_the_study(error: BaseException) -> bool:
    """A full disk would fail every cell, and the other processes may not have met this error."""
    return isinstance(error, DiskFull) or (process_group().size > 1 and not isinstance(error, Unavailable))


def _copy_pictures(out: Path, steps: list[dict[str, Any]], records: list[dict[str, Any]]) -> None:
    shown = {step["name"] for step in steps if step["pictures"]}
    for number, record in enumerate(records):
        cell = out / record["folder"]
        gallery = out / SCRATCH / "gallery" / str(number)
        for picture in (*cell.glob("gallery/*.png"), *cell.glob("samples.png")) if record["step"] in shown else ():
            gallery.mkdir(parents=True, exist_ok=True)
            shutil.copy(picture, gallery)
