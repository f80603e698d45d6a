"""Figures as text, and the table that says what they are. The page, the terminal and every export show these."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from epsball.core.stats import wilson

Labels = tuple[str, ...]

_CONDITIONS_IN_WORDS = {"attack": "attack {}", "suite": "{} suite", "norm": "{}", "eps": "eps {}"}


@dataclass(frozen=True)
class Quantity:
    """What is measured. Its fields are columns of the CSV."""

    metric: str = ""
    suite: str = ""
    norm: str = ""
    eps: float | None = None
    eps_label: str = ""
    white_box: bool | None = None


@dataclass(frozen=True)
class Measurement:
    """One result's value for one entry of a table: a rate, or the difference of two."""

    column: str
    quantity: Quantity
    value: float | None
    images: int
    cell: dict[str, Any] = field(default_factory=dict)
    """The part of the summary that it comes from, in a result with several rows."""
    no_answer: int | None = None
    """The images whose scores were not finite."""
    is_difference: bool = False
    interval: Sequence[float] | None = None
    """Only for a difference. A rate's interval follows from its images."""
    absence: str = "no images"
    """Shown in place of a value of None."""


@dataclass
class Entry:
    """The measurements of one row and column, one for each seed."""

    values: list[float] = field(default_factory=list)
    images: list[int] = field(default_factory=list)
    intervals: list[Sequence[float]] = field(default_factory=list)
    is_difference: bool = False
    quantity: Quantity = field(default_factory=Quantity)
    no_answer: int | None = None
    """The most in any seed."""
    published: float | None = None
    """In percent."""
    absence: str = "not run"

    @property
    def value(self) -> float | None:
        return fmean(self.values) if self.values else None

    @property
    def interval(self) -> tuple[float, float] | None:
        """For the sampling of images. Seeds share their images, so more of them do not narrow it."""
        if self.value is None or (self.is_difference and not self.intervals):
            return None
        if self.is_difference:
            return fmean(low for low, _ in self.intervals), fmean(high for _, high in self.intervals)
        return wilson(round(self.value * min(self.images)), min(self.images))

    def add(self, measurement: Measurement) -> None:
        self.quantity = measurement.quantity
        self.is_difference = measurement.is_difference
        if measurement.no_answer is not None:
            self.no_answer = max(self.no_answer or 0, measurement.no_answer)
        if measurement.interval is not None:
            self.intervals.append(measurement.interval)
        if measurement.value is None:
            self.absence = measurement.absence
        else:
            self.values.append(measurement.value)
            self.images.append(measurement.images)


@dataclass
class ResultTable:
    name: str
    title: str = ""
    seeds: int = 1
    headers: list[str] = field(default_factory=list)
    """Of the columns of text that name a row."""
    rows: dict[Labels, dict[str, Entry]] = field(default_factory=dict)
    """By their labels as they were asked for."""
    ran_as: dict[Labels, Labels] = field(default_factory=dict)
    """The labels to show, where another attack ran."""
    conditions: dict[Labels, dict[str, str]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    row_warnings: dict[Labels, list[str]] = field(default_factory=dict)
    source: str | None = None
    """Of the published figures."""
    is_heat_map: bool = False
    counted_images: list[str] = field(default_factory=list)
    """Clauses for the caption that say which images count."""

    @property
    def columns(self) -> list[str]:
        return unique(column for row in self.rows.values() for column in row)

    @property
    def counts(self) -> set[int]:
        """The numbers of images behind its figures."""
        return {min(entry.images) for row in self.rows.values() for entry in row.values() if entry.images}

    def at(self, row: Labels, column: str) -> Entry:
        return self.rows.setdefault(row, {}).setdefault(column, Entry())

    def warn(self, row: Labels, warnings: Iterable[str]) -> None:
        self.row_warnings[row] = unique([*self.row_warnings.get(row, ()), *warnings])

    def labels(self, row: Labels) -> Labels:
        return self.ran_as.get(row, row)

    def all_conditions(self) -> dict[str, str]:
        """Each condition, with every value that it takes."""
        keys = unique(key for one in self.conditions.values() for key in one)
        return {key: " or ".join(unique(one[key] for one in self.conditions.values())) for key in keys}

    def labelled_rows(self) -> tuple[list[str], dict[Labels, list[str]]]:
        """The headers and each row's labels, with a column more for any condition that only they could tell."""
        headers = list(self.headers)
        rows = {row: list(self.labels(row)) for row in self.rows}
        for key in self.all_conditions():
            values = {row: one[key] for row, one in self.conditions.items()}
            is_shown = key in headers and all(rows[row][headers.index(key)] == values[row] for row in values)
            if len(set(values.values())) > 1 and not is_shown:
                headers.append(key)
                for row, labels in rows.items():
                    labels.append(values.get(row, ""))
        return headers, rows

    def setting(self) -> str:
        """The suite, norm, eps and count."""
        counts = sorted(self.counts) or [0]
        count = str(counts[0]) if len(counts) == 1 else f"{counts[0]} to {counts[-1]}"
        return f"{in_words(self.all_conditions())}, {count} images"

    def caption(self) -> str:
        published = f" Published figures, in square brackets: {self.source}." if self.source else ""
        if not self.conditions:
            return f"Nothing was measured.{published}"
        metric = self.all_conditions()["metric"].capitalize()
        counted = " and".join(f" {clause}" for clause in self.counted_images)
        seeds = f" Each figure is the mean of {self.seeds} seeds." if self.seeds > 1 else ""
        return f"{metric}, in percent, with 95% intervals: {self.setting()}{counted}.{seeds}{published}"

    def remarks(self, entry: Entry, counts: set[int]) -> list[str]:
        """What sets one figure apart from the caption."""
        remarks = ["white-box"] if entry.quantity.white_box else []
        if entry.values and len(counts) > 1:
            remarks.append(f"{min(entry.images)} images")
        if 0 < len(entry.values) < self.seeds:
            remarks.append(f"{len(entry.values)} of {self.seeds} seeds")
        if entry.no_answer:
            remarks.append(f"{entry.no_answer} with no answer")
        return remarks


def in_words(conditions: dict[str, str]) -> str:
    """All but the metric, for a caption."""
    return ", ".join(form.format(conditions[key]) for key, form in _CONDITIONS_IN_WORDS.items() if key in conditions)


def unique(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(texts))


def percent(rate: float | None) -> str:
    return "n/a" if rate is None else f"{100 * rate:.1f}%"


def span(interval: Sequence[float]) -> str:
    return f"{100 * interval[0]:.1f} to {100 * interval[1]:.1f}"


def with_interval(rate: float | None, interval: Sequence[float]) -> str:
    return percent(rate) if rate is None else f"{percent(rate)} ({span(interval)})"


def amount(distance: float | None, norm: str) -> str:
    """A distance or a budget. Under linf it is in levels, and None is one at which nothing was found."""
    if distance is None:
        return "unbounded"
    in_levels = norm == "linf" and distance != 0
    digits = float(f"{distance * 255 if in_levels else distance:.3g}")
    return f"{digits:g}/255" if in_levels else f"{digits:g}"


def amount_span(interval: Sequence[float | None], norm: str) -> str:
    return f"{amount(interval[0], norm)} to {amount(interval[1], norm)}"


def points(difference: float) -> str:
    return f"{100 * difference:+.1f}"
