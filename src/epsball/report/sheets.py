"""A result's figures as plain tables, which the study's page and every export are made from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from epsball.stats import wilson

Summary = dict[str, Any]


@dataclass
class Figure:
    """One value for each seed: a rate, or the difference of two."""

    values: list[float] = field(default_factory=list)
    images: list[int] = field(default_factory=list)
    intervals: list[Sequence[float]] = field(default_factory=list)
    """Only for differences. A rate's interval follows from its images."""
    signed: bool = False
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


@dataclass
class Sheet:
    name: str
    title: str
    headers: list[str] = field(default_factory=list)
    """Of the columns of text that name a row."""
    rows: dict[tuple[str, ...], dict[str, Figure]] = field(default_factory=dict)
    source: str | None = None
    """Of the published figures."""

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self.rows.values() for column in row))

    def at(self, row: tuple[str, ...], column: str) -> Figure:
        return self.rows.setdefault(row, {}).setdefault(column, Figure())

    def add(self, labels: dict[str, str], summary: Summary) -> None:
        for more, column, value, images in _rates(summary):
            self.headers = list(labels | more)
            figure = self.at(tuple((labels | more).values()), column)
            if isinstance(value, dict):
                figure.signed = True
                figure.intervals += [value["interval"]] if "interval" in value else []
                value = value["difference"]
            if value is not None:
                figure.values.append(value)
                figure.images.append(images)


def sheets_of(summary: Summary) -> list[Sheet]:
    if summary["kind"] == "study":
        return [sheet for step in summary["steps"] if (sheet := step_sheet(step, summary["cells"])).rows]
    sheet = Sheet(summary["kind"], _TITLES[summary["kind"]])
    sheet.add({} if summary["kind"] == "transfer" else {"model": next(iter(summary["models"]))}, summary)
    return [sheet]


def step_sheet(step: Summary, cells: Sequence[Summary]) -> Sheet:
    """A model that could not be had keeps its row or column."""
    sheet = Sheet(step["name"], step["title"] or step["name"])
    for cell in (cell for cell in cells if cell["step"] == step["name"] and cell["kind"] in _TITLES):
        labels = cell["varied"] or ({} if cell["kind"] == "transfer" else {"step": cell["step"]})
        planned = [(source, attack) for source in cell.get("sources", ()) for attack in cell["attacks"]]
        for source, attack in planned:
            sheet.headers = [*labels, "source", "attack"]
            for target in cell["targets"]:
                figure = sheet.at((*labels.values(), source, "".join(attack.split()).lower()), target)
                figure.absence = "not available" if {source, target} & set(cell["absent"]) else "not run"
        if "summary" in cell:
            sheet.add(labels, cell["summary"])
        elif not planned:
            sheet.headers = list(labels)
            sheet.at(tuple(labels.values()), "Clean").absence = "not available" if cell["absent"] else "not run"
    if published := step["published"]:
        sheet.source = published["source"]
        for row in list(sheet.rows):
            for column, value in zip(published["columns"], published["rows"].get(" / ".join(row), ()), strict=False):
                sheet.at(row, column).published = value
    return sheet


_TITLES = {
    "transfer": "Fooling rate",
    "attack": "Accuracy",
    "evaluate": "Accuracy",
    "train": "Accuracy before and after training",
}


def _rates(run: Summary) -> Iterator[tuple[dict[str, str], str, Any, int]]:
    """More labels for the row, the column, a rate or a change, and its number of images."""
    images = run["images"]
    if run["kind"] == "transfer":
        for cell in run["cells"]:
            rates, labels = cell.get("targeted", cell), {"source": cell["source"], "attack": cell["attack"]}
            yield labels, cell["target"], rates.get("rate", cell["fooling_rate"]), rates["images"]
    elif run["kind"] == "train":
        for title, key in (("Clean", "clean"), ("Attacked", "attacked"), ("Strong suite", "robust")):
            yield {}, f"{title} before", run["before"][f"{key}_accuracy"], images
            yield {}, title, run[f"{key}_accuracy"], images
            yield {}, f"{title} change", run["changes"][key], images
        if "generated_accuracy" in run:
            yield {}, "Generated", run["generated_accuracy"], run["unseen_generated_images"]
    else:
        yield {}, "Clean", run["clean_accuracy"], images
        for point in (point for point in run.get("curve", ()) if point["eps"] > 0):
            yield {}, f"Robust at {point['eps_label']}", point["robust_accuracy"], images
        if run["kind"] == "attack":
            yield {}, "Attacked", run["robust_accuracy"], images
