"""Numbers and tables as the page and the terminal both show them."""

from collections.abc import Sequence
from typing import Any

Cell = dict[str, Any]


def percent(rate: float | None) -> str:
    return "n/a" if rate is None else f"{100 * rate:.1f}%"


def span(interval: Sequence[float]) -> str:
    return f"{100 * interval[0]:.1f} to {100 * interval[1]:.1f}"


def with_interval(rate: float | None, interval: Sequence[float]) -> str:
    return percent(rate) if rate is None else f"{percent(rate)} ({span(interval)})"


def points(difference: float) -> str:
    return f"{100 * difference:+.1f}"


def grid(cells: Sequence[Cell]) -> tuple[list[str], list[list[Cell | None]]]:
    """The targets, and for each source and attack a row with one cell per target."""
    targets = list(dict.fromkeys(cell["target"] for cell in cells))
    rows: dict[tuple[str, str], dict[str, Cell]] = {}
    for cell in cells:
        rows.setdefault((cell["source"], cell["attack"]), {})[cell["target"]] = cell
    return targets, [[row.get(target) for target in targets] for row in rows.values()]


def training_rows(run: dict[str, Any]) -> list[tuple[str, Cell, str, str]]:
    """Each measure's title, its change, and the summary's keys for its rate and interval."""
    changes = run["changes"]
    return [
        ("Clean", changes["clean"], "clean_accuracy", "clean_interval"),
        (
            f"Under the attack of {run['training_attack']}",
            changes["attacked"],
            "attacked_accuracy",
            "attacked_interval",
        ),
        ("Under the strong suite", changes["robust"], "robust_accuracy", "interval"),
    ]
