"""Progress on standard error: a bar on a terminal or in a notebook, and a line now and then in a log."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from time import monotonic

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    Task,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

from epsball.runtime.context import set_within
from epsball.runtime.distributed import process_group
from epsball.runtime.messages import one_line

Advance = Callable[[float], None]

_SECONDS_TO_FIRST_LINE = 10
_SECONDS_BETWEEN_LINES = 30


class _Log:
    def __init__(self) -> None:
        self._due = monotonic() + _SECONDS_TO_FIRST_LINE

    def write_if_due(self, task: Task) -> None:
        if monotonic() < self._due:
            return
        self._due = monotonic() + _SECONDS_BETWEEN_LINES
        line = f"{task.description}: {task.percentage:.0f}% after {timedelta(seconds=round(task.elapsed or 0))}"
        if task.time_remaining:
            line += f", about {timedelta(seconds=task.time_remaining)} left"
        with suppress(BrokenPipeError):  # the work matters more than its reader
            print(line, file=sys.stderr, flush=True)


_common_log: ContextVar[_Log | None] = ContextVar("log", default=None)


def sharing_log() -> AbstractContextManager[object]:
    """The bars inside keep one clock, so that a long run of short stages is not silent either."""
    return set_within(_common_log, _Log())


def ignore(amount: float) -> None:
    """An `Advance` for work that has no bar."""


@contextmanager
def bar(description: str, total: float, shared: bool = True) -> Iterator[Advance]:
    """`shared` work is split over the processes."""
    console = Console(stderr=True)
    is_watched = console.is_interactive or console.is_jupyter
    log = _common_log.get() or _Log()
    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
        disable=not is_watched or not process_group().is_main,
    ) as progress:
        progress.add_task(one_line(description), total=total)
        (task,) = progress.tasks

        def advance(amount: float) -> None:
            progress.advance(task.id, amount * (process_group().size if shared else 1))
            if process_group().is_main and not is_watched:
                log.write_if_due(task)

        yield advance
