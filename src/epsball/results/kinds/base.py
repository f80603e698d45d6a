"""What a kind of result says about itself. The page, the terminal, the exports and a study's tables follow from it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from epsball.results.report.exports import heading, text_rows, warning_lines
from epsball.results.report.layout import Labels, Measurement, Quantity, ResultTable, in_words, unique

Summary = dict[str, Any]
Printed = str | list[list[str]]
"""For the terminal: a line, or a table whose first row is its header."""


@dataclass(frozen=True)
class Report:
    """A view of one result's summary, which may have been written by an earlier release."""

    summary: Summary

    template: ClassVar[str] = "base.html"
    """The page, beside this file. This one shows the `tables`."""
    why_no_page: ClassVar[str] = ""

    def tables(self) -> list[ResultTable]:
        """What is exported as CSV, Markdown and LaTeX."""
        return []

    def terminal(self) -> list[Printed]:
        """Warnings come again under the figures, since standard error has scrolled by or gone elsewhere."""
        return [*self.figures(), *warning_lines(self.caveats())]

    def figures(self) -> list[Printed]:
        """What the terminal shows above the warnings."""
        return [part for table in self.tables() for part in printed(table)]

    def doubts(self) -> list[str]:
        """Why the figures cannot be taken at face value. They stand right beside them."""
        stored = list(self.summary.get("doubts") or ())
        if stored or self.summary.get("labelled", True):
            return stored
        return [f"There are no true labels. Each image's label is what {self.labeller()} predicts for it when clean."]

    def accuracy_name(self) -> str:
        """Without true labels, all that can be measured is whether the answers change."""
        if self.summary.get("targeted"):
            return "share not taken for the target"
        return "accuracy" if self.summary["labelled"] else "agreement with clean predictions"

    def labeller(self) -> str:
        """The model whose answers stand in for missing labels."""
        return "the model"

    def caveats(self) -> list[str]:
        return unique([*self.doubts(), *self.summary.get("warnings", ())])


class MeasuredReport(Report, ABC):
    """A result with rates, which fill a table of its own, or rows of a study's table."""

    row_headers: ClassVar[Labels] = ()
    """What tells its rows apart, if it has several."""

    @abstractmethod
    def conditions(self) -> dict[str, str]:
        """What all its figures share: the "metric", and any of "attack", "suite", "norm" and "eps"."""

    @abstractmethod
    def measurements(self) -> Iterable[Measurement]: ...

    def counted_images(self) -> list[str]:
        """Clauses for the caption that say which images count, unless all do."""
        return []

    def tables(self) -> list[ResultTable]:
        table = ResultTable(self.summary["kind"], warnings=self.caveats())
        self.add_to(table, {} if self.row_headers else {"model": next(iter(self.summary["models"]))})
        return [table]

    def add_to(self, table: ResultTable, labels: dict[str, str]) -> None:
        """Each seed of a study adds to the same rows."""
        table.headers = [*labels, *self.row_headers]
        table.counted_images = unique([*table.counted_images, *self.counted_images()])
        for measurement in self.measurements():
            row = self.row_for(measurement, table, labels)
            table.at(row, measurement.column).add(measurement)
            table.conditions[row] = self.conditions()
            table.warn(row, self.caveats())

    def row_for(self, measurement: Measurement, table: ResultTable, labels: dict[str, str]) -> Labels:
        return tuple(labels.values())

    @classmethod
    def reserve_rows(cls, table: ResultTable, labels: Labels, cell: Summary, absence: str) -> list[Labels]:
        """Makes the rows that a study's cell is to fill, and says in them why it has not."""
        if "summary" not in cell:
            table.at(labels, "Clean").absence = "not available" if cell["absent"] else absence
        return [labels]

    def setting(self) -> str:
        return f"{in_words(self.conditions())}, {self.summary['images']} images"

    def budget(self) -> dict[str, str]:
        """The conditions that name the threat model."""
        return {"norm": self.summary["norm"], "eps": self.summary["eps_label"]}

    def under_attack(self, metric: str, suite: str = "", white_box: bool | None = None) -> Quantity:
        """A metric at the result's own budget."""
        return Quantity(metric, suite, self.summary["norm"], self.summary["eps"], self.summary["eps_label"], white_box)

    def clean_accuracy(self) -> Measurement:
        """Without labels it would be 100% for any model."""
        value = self.summary["clean_accuracy"] if self.summary["labelled"] else None
        absence = "no images" if self.summary["labelled"] else "no labels"
        return Measurement("Clean", Quantity("clean accuracy"), value, self.summary["images"], absence=absence)

    def no_answer_lines(self) -> list[str]:
        count = self.summary.get("no_answer")
        return [f"No answer, and counted as wrong: {count} images"] if count else []


def printed(table: ResultTable) -> list[Printed]:
    return [heading(table), text_rows(table, unit="%")]
