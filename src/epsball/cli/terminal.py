"""What the commands print."""

import io
import json
import logging
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from epsball.messages import EpsballWarning, logger
from epsball.team import team


@contextmanager
def showing_messages() -> Iterator[None]:
    """Notes and warnings as plain lines on standard error. In a team, only the leader speaks."""
    handler = logging.StreamHandler() if team().leads else logging.NullHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings(), redirect_stdout(sys.stdout if team().leads else io.StringIO()):
            warnings.simplefilter("always", EpsballWarning)
            warnings.showwarning = lambda message, *_, **__: logger.warning(f"Warning: {message}")
            yield
    finally:
        logger.removeHandler(handler)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(*(Column(header, overflow="fold") for header in headers), box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 200).print(table)


def print_result(summary: dict[str, Any], out: Path | None, as_json: bool) -> None:
    if as_json:
        print(json.dumps(summary, indent=1))
    else:
        _PRINTERS[summary["kind"]](summary)
    if out is not None and team().leads:
        print(f"Report: {out / 'report.html'}", file=sys.stderr if as_json else sys.stdout)


def _print_transfer(summary: dict[str, Any]) -> None:
    from epsball.report.tables import grid, percent, span

    def show(cell: Any, targeted: bool) -> str:
        rates = cell["targeted"] if targeted else cell
        return f"{percent(rates['rate' if targeted else 'fooling_rate'])} ({span(rates['interval'])})"

    targets, rows = grid(summary["cells"])
    for targeted in (False, True) if "targeted" in summary["cells"][0] else (False,):
        what = "Targeted success" if targeted else "Fooling"
        print(f"{what} rate (95% interval), {summary['images']} images, {summary['norm']} {summary['eps_label']}")
        names = [(cell["source"], cell["attack"]) for cell in summary["cells"][:: len(targets)]]
        lines = [[*name, *(show(cell, targeted) for cell in row)] for name, row in zip(names, rows, strict=True)]
        print_table(["Source", "Attack", *targets], lines)


def _print_attack(summary: dict[str, Any]) -> None:
    from epsball.report.tables import percent, span

    _print_transfer(summary)
    print(f"Clean accuracy {percent(summary['clean_accuracy'])}, error rate {percent(summary['error_rate'])}")
    print(f"Accuracy under this attack {percent(summary['robust_accuracy'])} ({span(summary['interval'])})")


def _print_evaluation(summary: dict[str, Any]) -> None:
    from epsball.report.tables import percent, span

    labels = {point["eps"]: point["eps_label"] for point in summary["curve"]}
    stages = [
        (one["name"], labels[one["eps"]], str(one["standing"]), str(one["found"]), f"{one['seconds']:.1f}")
        for one in summary["stages"]
    ]
    if stages:
        print_table(["Stage", "eps", "Standing", "Broken", "Seconds"], stages)
    print(f"{summary['images']} images, {summary['norm']}, {summary['suite']} suite; 95% intervals in brackets")
    print(f"Clean accuracy: {percent(summary['clean_accuracy'])} ({span(summary['clean_interval'])})")
    for point in summary["curve"]:
        print(
            f"Robust accuracy at {point['eps_label']}: {percent(point['robust_accuracy'])} ({span(point['interval'])})"
        )


def _print_training(summary: dict[str, Any]) -> None:
    from epsball.report.tables import percent, points, span, training_rows

    def show(side: dict[str, Any], rate: str, interval: str) -> str:
        return f"{percent(side[rate])} ({span(side[interval])})"

    print(f"Kept epoch {summary['kept_epoch']}. {summary['images']} images, {summary['norm']} {summary['eps_label']}")
    rows = [
        (title, show(summary["before"], *keys), show(summary, *keys), points(change["difference"]))
        for title, change, *keys in training_rows(summary)
    ]
    print_table(["Accuracy (95% interval)", "Before", "After", "Difference"], rows)


def _print_generation(summary: dict[str, Any]) -> None:
    print(f"Kept {summary['images']} of {summary['drawn']} images. By class: {summary['class_counts']}")


def _print_study(summary: dict[str, Any]) -> None:
    from epsball.report.exports import text_rows
    from epsball.report.sheets import sheets_of

    for sheet in sheets_of(summary):
        print(f"{sheet.title}: percent (95% interval){' [published]' if sheet.source else ''}")
        header, *rows = text_rows(sheet)
        print_table(header, rows)
    print(f"{sum(cell['status'] == 'done' for cell in summary['cells'])} of {len(summary['cells'])} cells are done.")


def _print_plan(summary: dict[str, Any]) -> None:
    def about(cell: dict[str, Any]) -> str:
        sizes = [f"{len(cell[key])} {key}" for key in ("sources", "attacks", "targets") if key in cell]
        lacking = [f"{len(cell['needs'])} models need your own files"] if cell["needs"] else []
        return ", ".join([*(f"{key} {value}" for key, value in cell["varied"].items()), *sizes, *lacking])

    def duration(seconds: float) -> str:
        return (
            f"{seconds:.0f} s"
            if seconds < 100
            else f"{seconds / 60:.0f} min"
            if seconds < 6000
            else f"{seconds / 3600:.1f} h"
        )

    rows = [
        (cell["step"], cell["kind"], about(cell), str(cell["seed"]), str(cell["images"]), duration(cell["seconds"]))
        for cell in summary["cells"]
    ]
    print_table(["Step", "Kind", "Cell", "Seed", "Images", "Estimate"], rows)
    print(f"{len(rows)} cells, with a rough estimate of {duration(summary['seconds'])} on this machine.")


_PRINTERS = {
    "study": _print_study,
    "plan": _print_plan,
    "train": _print_training,
    "generate": _print_generation,
    "evaluate": _print_evaluation,
    "attack": _print_attack,
    "transfer": _print_transfer,
}
