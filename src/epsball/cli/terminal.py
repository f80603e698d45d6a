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
from typing import Any, TextIO

from epsball.results.kinds import report_of
from epsball.runtime.distributed import process_group
from epsball.runtime.messages import EpsballWarning, logger, one_line, printable


@contextmanager
def showing_messages(debug: bool = False) -> Iterator[None]:
    """Notes and warnings as plain lines on standard error. Under torchrun, only the main process prints."""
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
    for part in [json.dumps(summary, indent=1)] if as_json else report_of(summary).terminal():
        if isinstance(part, str):
            say(part)
        else:
            print_table(part[0], part[1:])
    if out is not None and process_group().is_main:
        say(f"Report: {out / 'report.html'}", sys.stderr if as_json else sys.stdout)
