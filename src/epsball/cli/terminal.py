"""What the commands print."""

import io
import json
import logging
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from epsball.runtime.distributed import process_group
from epsball.runtime.messages import EpsballWarning, logger, one_line, printable

if TYPE_CHECKING:
    from epsball.results.report.layout import FigureTable


@contextmanager
def showing_messages(debug: bool = False) -> Iterator[None]:
    """Notes and warnings as plain lines on standard error. In a team, only the leader speaks."""
    handler = logging.StreamHandler() if process_group().is_main else logging.NullHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG if debug else logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that a pipe's encoding lacks must not cost the figures
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings(), redirect_stdout(sys.stdout if process_group().is_main else io.StringIO()):
            warnings.simplefilter("always", EpsballWarning)
            warnings.showwarning = lambda message, *_, **__: logger.warning(f"Warning: {message}")
            yield
    finally:
        logger.removeHandler(handler)


def say(text: str, stream: TextIO | None = None, end: str = "\n") -> None:
    """Prints text as text. A reader that has gone, as `head` does, changes neither the work nor the exit code."""
    stream = stream or sys.stdout
    try:
        print(printable(text), end=end, file=stream, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        say("", stream, end="")


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    columns = (Column(one_line(header), overflow="fold") for header in headers)
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*map(one_line, row))
    console = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 200)
    say("".join(segment.text for segment in console.render(table)), end="")


def print_result(summary: dict[str, Any], out: Path | None, as_json: bool) -> None:
    if as_json:
        say(json.dumps(summary, indent=1))
    else:
        _PRINTERS[summary["kind"]](summary)
    if out is not None and process_group().is_main:
        say(f"Report: {out / 'report.html'}", sys.stderr if as_json else sys.stdout)


def _print_warnings(warnings: Iterable[str]) -> None:
    """Again under the figures, since standard error has scrolled by or gone elsewhere."""
    for text in warnings:
        say(f"Warning: {one_line(text)}")


def _print_figures(table: "FigureTable") -> None:
    from epsball.results.report.exports import heading, text_rows

    say(heading(table))
    header, *rows = text_rows(table, unit="%")
    print_table(header, rows)


def _print_success(summary: dict[str, Any]) -> None:
    """The fooling rates, and then those of hitting the aim if there was one."""
    from epsball.results.report.readings import is_targeted
    from epsball.results.report.tables import result_table

    summary = summary | {"kind": "transfer"}
    if is_targeted(summary):
        unaimed = [{key: value for key, value in cell.items() if key != "targeted"} for cell in summary["cells"]]
        _print_figures(result_table(summary | {"cells": unaimed}))
    _print_figures(result_table(summary))


def _print_transfer(summary: dict[str, Any]) -> None:
    from epsball.results.report.readings import caveats

    _print_success(summary)
    _print_warnings(caveats(summary))


def _print_attack(summary: dict[str, Any]) -> None:
    from epsball.results.report.formatting import percent, with_interval
    from epsball.results.report.readings import accuracy_name, caveats

    _print_success(summary)
    if summary["labelled"]:
        say(f"Clean accuracy {percent(summary['clean_accuracy'])}, error rate {percent(summary['error_rate'])}")
    attacked = with_interval(summary["robust_accuracy"], summary["interval"])
    say(f"{accuracy_name(summary).capitalize()} under this attack {attacked}, of all {summary['images']} images")
    _print_warnings(caveats(summary))


def _print_evaluation(summary: dict[str, Any]) -> None:
    from epsball.results.report.formatting import with_interval
    from epsball.results.report.readings import caveats

    labels = {point["eps"]: point["eps_label"] for point in summary["curve"]}
    stages = [
        (one["name"], labels[one["eps"]], str(one["standing"]), str(one["found"]), f"{one['seconds']:.1f}")
        for one in summary["stages"]
    ]
    if stages:
        print_table(["Stage", "eps", "Standing", "Broken", "Seconds"], stages)
    say(f"{summary['images']} images, {summary['norm']}, {summary['suite']} suite; 95% intervals in brackets")
    clean = with_interval(summary["clean_accuracy"], summary["clean_interval"])
    say(f"Clean accuracy: {clean if summary['labelled'] else 'no labels'}")
    for point in summary["curve"]:
        robust = with_interval(point["robust_accuracy"], point["interval"])
        say(f"Robust accuracy at {point['eps_label']}: {robust}")
    _print_no_answer(summary)
    _print_warnings(caveats(summary))


def _print_no_answer(summary: dict[str, Any]) -> None:
    if summary.get("no_answer"):
        say(f"No answer, and counted as wrong: {summary['no_answer']} images")


def _print_training(summary: dict[str, Any]) -> None:
    from epsball.results.report.formatting import points, training_rows, with_interval
    from epsball.results.report.readings import caveats, setting

    say(f"Kept epoch {summary['kept_epoch']}. Tested with {setting(summary)}")
    rows = []
    for title, change, rate, interval in training_rows(summary):
        sides = [with_interval(side[rate], side[interval]) for side in (summary["before"], summary)]
        rows.append([title, *sides, points(change["difference"])])
    print_table(["Accuracy (95% interval)", "Before", "After", "Difference"], rows)
    _print_no_answer(summary)
    _print_warnings(caveats(summary))


def _print_generation(summary: dict[str, Any]) -> None:
    say(f"Kept {summary['images']} of {summary['drawn']} images. By class: {summary['class_counts']}")


def _print_study(summary: dict[str, Any]) -> None:
    from epsball.results.report.tables import tables_of

    for table in tables_of(summary):
        _print_figures(table)
        _print_warnings(table.warnings)
    say(f"{sum(cell['status'] == 'done' for cell in summary['cells'])} of {len(summary['cells'])} cells are done.")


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
    say(f"{len(rows)} cells, with a rough estimate of {duration(summary['seconds'])} on this machine.")


_PRINTERS = {
    "study": _print_study,
    "plan": _print_plan,
    "train": _print_training,
    "generate": _print_generation,
    "evaluate": _print_evaluation,
    "attack": _print_attack,
    "transfer": _print_transfer,
}
