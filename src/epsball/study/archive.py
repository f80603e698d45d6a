"""Setting aside, in earlier/, the results that a study would otherwise write over."""

import shutil
from itertools import count
from pathlib import Path
from typing import Any

from epsball.results.folder import read_summary
from epsball.runtime.messages import EpsballError

_FIGURES = ("source", "attack", "target", "images", "fooled", "robust")


def new_archive(out: Path) -> Path:
    folder = next(path for number in count(1) if not (path := out / "earlier" / str(number)).exists())
    folder.mkdir(parents=True)
    return folder


def keep_earlier_report(out: Path, records: list[dict[str, Any]]) -> str | None:
    """If the folder's report has, or may have, a figure that the new one will not. Returns what to tell the user."""
    if not (out / "summary.json").exists():
        return None
    try:
        if _figures(read_summary(out)["cells"]) <= _figures(records):
            return None
        reason = "The study has changed."
    except (EpsballError, KeyError, TypeError):
        reason = "The study's summary.json was damaged, and has been made again."
    archive = new_archive(out)
    for name in ("summary.json", "results.parquet", "report.html"):
        if (out / name).exists():
            shutil.copy(out / name, archive)
    return f"{reason} Its earlier report is now in {archive}."


def _figures(records: list[dict[str, Any]]) -> set[str]:
    summaries = [(record["folder"], record["summary"]) for record in records if "summary" in record]
    return {
        repr((folder, [part.get(key) for key in _FIGURES]))
        for folder, summary in summaries
        for part in summary.get("cells", [summary])
    }
