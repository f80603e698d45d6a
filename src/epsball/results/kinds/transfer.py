"""`transfer`: a fooling rate for each source, attack and target. The summary calls each of those a cell."""

from collections.abc import Iterator
from itertools import product
from statistics import fmean
from typing import Any

from epsball.results.kinds.base import MeasuredReport, Printed, Summary, printed
from epsball.results.report import charts
from epsball.results.report.layout import Labels, Measurement, ResultTable, unique


class FoolingReport(MeasuredReport):
    """What `attack` and `transfer` share."""

    def is_targeted(self) -> bool:
        return any("targeted" in cell for cell in self.summary["cells"])

    def success_name(self) -> str:
        return "targeted success rate" if self.is_targeted() else "fooling rate"

    def labeller(self) -> str:
        return str(self.summary["cells"][0]["source"])

    def figures(self) -> list[Printed]:
        """The fooling rates, and then the targeted success rates if there are any."""
        cells = self.summary["cells"]
        untargeted = [{key: value for key, value in cell.items() if key != "targeted"} for cell in cells]
        parts = []
        for shown in (untargeted, cells) if self.is_targeted() else (cells,):
            (table,) = TransferReport(self.summary | {"cells": shown}).tables()
            parts += printed(table)
        return parts

    @staticmethod
    def grid(cells: list[Summary]) -> tuple[list[str], list[list[Summary | None]]]:
        """The targets, and for each source and attack a row with one cell per target."""
        targets = unique(cell["target"] for cell in cells)
        rows: dict[tuple[str, str], dict[str, Summary]] = {}
        for cell in cells:
            rows.setdefault((cell["source"], cell["attack"]), {})[cell["target"]] = cell
        return targets, [[row.get(target) for target in targets] for row in rows.values()]


class TransferReport(FoolingReport):
    template = "transfer.html"
    row_headers = ("source", "attack")

    def conditions(self) -> dict[str, str]:
        return {"metric": self.success_name(), **self.budget()}

    def counted_images(self) -> list[str]:
        clauses = ["that the target gets right when clean"]
        return [*clauses, "that are not of the class aimed at"] if self.is_targeted() else clauses

    def measurements(self) -> Iterator[Measurement]:
        for cell in self.summary["cells"]:
            quantity = self.under_attack(self.success_name(), white_box=cell["white_box"])
            yield Measurement(cell["target"], quantity, *success(cell), cell=cell, no_answer=cell.get("no_answer"))

    def row_for(self, measurement: Measurement, table: ResultTable, labels: dict[str, str]) -> Labels:
        """The row that a study has reserved for the attack that it asked for, though another may have run."""
        cell = measurement.cell
        ran = (*labels.values(), cell["source"], cell["attack"])
        reserved = (*ran[:-1], _attack_label(cell.get("asked") or cell["attack"]))
        row = reserved if reserved in table.rows else ran
        table.ran_as[row] = ran
        return row

    @classmethod
    def reserve_rows(cls, table: ResultTable, labels: Labels, cell: Summary, absence: str) -> list[Labels]:
        table.is_heat_map = True
        rows = [
            (*labels, source, _attack_label(attack)) for source, attack in product(cell["sources"], cell["attacks"])
        ]
        for row, target in product(rows, cell["targets"]):
            is_absent = row[-2] in cell["absent"] or target in cell["absent"]
            table.at(row, target).absence = "not available" if is_absent else absence
        return rows

    def rate_against_cost(self, rows: list[list[Summary]]) -> str:
        """A row with no rate is left out, and one that rests on white-box cells says so."""
        figure = charts.percent_plot(self.success_name(), self.setting(), "Passes per image", "Seconds for all images")
        by_passes, by_time = figure.axes
        several_sources = len({row[0]["source"] for row in rows}) > 1
        for index, row in enumerate(rows):
            black_box = [cell for cell in row if not cell["white_box"]]
            rates = [100 * rate for rate, _ in map(success, black_box or row) if rate is not None]
            if not rates:
                continue
            label = charts.plain(row[0]["attack"] + (f" from {row[0]['source']}" if several_sources else ""))
            label += "" if black_box else ", white-box"
            style: dict[str, Any] = {"marker": "os^Dv"[index // 10 % 5], "color": f"C{index % 10}", "clip_on": False}
            by_passes.plot(row[0]["passes"], fmean(rates), linestyle="", label=label, **style)
            by_time.plot(row[0]["seconds"], fmean(rates), linestyle="", **style)
        for axes in figure.axes:
            axes.set_xlim(0, 1.1 * axes.get_xlim()[1])
        charts.legend_below(figure)
        return charts.embedded(figure)


def success(cell: Summary) -> tuple[float | None, int]:
    """The rate at which an attack did what it set out to do, and the number of images that count."""
    if "targeted" in cell:
        return cell["targeted"]["rate"], cell["targeted"]["images"]
    return cell["fooling_rate"], cell["images"]


def _attack_label(name: str) -> str:
    return "".join(name.split()).lower()
