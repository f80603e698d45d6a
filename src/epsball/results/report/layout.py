"""A table of figures that says what they are. The study's page, the terminal and every export show these."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from epsball.core.stats import wilson
from epsball.results.report.readings import Measure, Reading, Summary, caveats, conditions, in_words, readings

Labels = tuple[str, ...]


@dataclass
class Figure:
    """One value for each seed: a rate, or the difference of two."""

    values: list[float] = field(default_factory=list)
    images: list[int] = field(default_factory=list)
    intervals: list[Sequence[float]] = field(default_factory=list)
    """Only for differences. A rate's interval follows from its images."""
    signed: bool = False
    measure: Measure = field(default_factory=Measure)
    no_answer: int | None = None
    """The most images, in any seed, whose scores were not finite."""
    published: float | None = None
    """In percent."""
    absence: str = "not run"

    @property
    def value(self) -> float | None:
        return fmean(self.values) if self.values else None

    @property
    def interval(self) -> tuple[float, float] | None:
        """For the sampling of images. Seeds share their images, so more of them do not narrow it."""
        if self.value is None or (self.signed and not self.intervals):
            return None
        if self.signed:
            return fmean(one[0] for one in self.intervals), fmean(one[1] for one in self.intervals)
        return wilson(round(self.value * min(self.images)), min(self.images))

    def add(self, reading: Reading) -> None:
        self.measure = reading.measure
        self.signed = reading.signed
        if reading.no_answer is not None:
            self.no_answer = max(self.no_answer or 0, reading.no_answer)
        if reading.interval is not None:
            self.intervals.append(reading.interval)
        if reading.value is None:
            self.absence = reading.absence
        else:
            self.values.append(reading.value)
            self.images.append(reading.images)


@dataclass
class FigureTable:
    name: str
    title: str = ""
    seeds: int = 1
    headers: list[str] = field(default_factory=list)
    """Of the columns of text that name a row."""
    rows: dict[Labels, dict[str, Figure]] = field(default_factory=dict)
    """By their labels as they were asked for."""
    ran_as: dict[Labels, Labels] = field(default_factory=dict)
    """The labels to show, where another attack ran."""
    conditions: dict[Labels, dict[str, str]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    row_warnings: dict[Labels, list[str]] = field(default_factory=dict)
    source: str | None = None
    """Of the published figures."""
    of_transfer: bool = False

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self.rows.values() for column in row))

    @property
    def counts(self) -> set[int]:
        """The numbers of images behind its figures."""
        return {min(figure.images) for row in self.rows.values() for figure in row.values() if figure.images}

    def at(self, row: Labels, column: str) -> Figure:
        return self.rows.setdefault(row, {}).setdefault(column, Figure())

    def add(self, labels: dict[str, str], summary: Summary) -> None:
        self.of_transfer = summary["kind"] == "transfer"
        self.headers = [*labels, "source", "attack"] if self.of_transfer else list(labels)
        for reading in readings(summary):
            row = self._row_of(labels, reading.cell, summary)
            self.at(row, reading.column).add(reading)
            self.conditions[row] = conditions(summary)
            self.row_warnings[row] = unique([*self.row_warnings.get(row, ()), *caveats(summary)])

    def _row_of(self, labels: dict[str, str], cell: Summary | None, summary: Summary) -> Labels:
        row = tuple(labels.values())
        if cell is not None:
            ran = (*row, cell["source"], cell["attack"])
            planned = (*row, cell["source"], attack_label(cell.get("asked") or cell["attack"]))
            row = planned if planned in self.rows else ran
            self.ran_as[row] = ran
        elif summary["kind"] == "attack" and "attack" in labels:
            (only,) = summary["cells"]
            if only.get("asked", only["attack"]) != only["attack"]:
                self.ran_as[row] = tuple((labels | {"attack": only["attack"]}).values())
        return row

    def labels(self, row: Labels) -> Labels:
        return self.ran_as.get(row, row)

    def all_conditions(self) -> dict[str, str]:
        """Each condition, with every value that it takes."""
        keys = unique(key for one in self.conditions.values() for key in one)
        return {key: " or ".join(unique(one[key] for one in self.conditions.values())) for key in keys}

    def labelled_rows(self) -> tuple[list[str], dict[Labels, list[str]]]:
        """The headers and each row's labels, with a column more for any condition that only they could tell."""
        headers, rows = list(self.headers), {row: list(self.labels(row)) for row in self.rows}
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
        if not self.conditions:
            return "Nothing was measured." + self._published()
        metric = self.all_conditions()["metric"].capitalize()
        counted = " that the target gets right when clean" if self.of_transfer else ""
        if any(one["metric"].startswith("targeted") for one in self.conditions.values()):
            counted += " and that are not of the class aimed at"
        seeds = f" Each figure is the mean of {self.seeds} seeds." if self.seeds > 1 else ""
        return f"{metric}, in percent, with 95% intervals: {self.setting()}{counted}.{seeds}{self._published()}"

    def _published(self) -> str:
        return f" Published figures, in square brackets: {self.source}." if self.source else ""

    def remarks(self, figure: Figure, counts: set[int]) -> list[str]:
        """What sets one figure apart from the caption."""
        remarks = ["white-box"] if figure.measure.white_box else []
        if figure.values and len(counts) > 1:
            remarks.append(f"{min(figure.images)} images")
        if 0 < len(figure.values) < self.seeds:
            remarks.append(f"{len(figure.values)} of {self.seeds} seeds")
        if figure.no_answer:
            remarks.append(f"{figure.no_answer} with no answer")
        return remarks


def attack_label(name: str) -> str:
    return "".join(name.split()).lower()


def unique(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(texts))
