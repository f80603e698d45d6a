"""Numbers as the page and the terminal both show them."""

from collections.abc import Sequence


def percent(rate: float | None) -> str:
    return "n/a" if rate is None else f"{100 * rate:.1f}%"


def span(interval: Sequence[float]) -> str:
    return f"{100 * interval[0]:.1f} to {100 * interval[1]:.1f}"


def with_interval(rate: float | None, interval: Sequence[float]) -> str:
    return percent(rate) if rate is None else f"{percent(rate)} ({span(interval)})"


def points(difference: float) -> str:
    return f"{100 * difference:+.1f}"
