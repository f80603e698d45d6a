"""Progress bars on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from epsball.team import team

Advance = Callable[[float], None]


def ignore(amount: float) -> None:
    """An `Advance` for work that has no bar."""


@contextmanager
def bar(description: str, total: float, shared: bool = True) -> Iterator[Advance]:
    """Shows a bar on a terminal or in a notebook, and nothing in a log. `shared` work is split over the team."""
    console = Console(stderr=True)
    title = TextColumn("{task.description}", markup=False)
    with Progress(
        *(title, BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), TimeRemainingColumn()),
        console=console,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
        disable=not (console.is_terminal or console.is_jupyter) or not team().leads,
    ) as progress:
        task = progress.add_task(description, total=total)
        yield lambda amount: progress.advance(task, amount * (team().size if shared else 1))
