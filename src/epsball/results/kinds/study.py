"""A study: one table for each step, which the results of the step's cells fill. Also its dry run."""

from fractions import Fraction

from epsball.results.kinds import report_class, report_of
from epsball.results.kinds.base import MeasuredReport, Printed, Report, Summary, printed
from epsball.results.report import charts
from epsball.results.report.exports import warning_lines
from epsball.results.report.layout import Entry, Labels, ResultTable, unique


class StudyReport(Report):
    template = "study.html"

    def tables(self) -> list[ResultTable]:
        return [table for table in map(self.step_table, self.summary["steps"]) if table.rows]

    def terminal(self) -> list[Printed]:
        parts = [part for table in self.tables() for part in (*printed(table), *warning_lines(table.warnings))]
        statuses = [cell["status"] for cell in self.summary["cells"]]
        return [*parts, f"{statuses.count('done')} of {len(statuses)} cells are done."]

    def step_table(self, step: Summary) -> ResultTable:
        """A cell that was not run, or a model that could not be had, keeps its row or column."""
        cells = [cell for cell in self.summary["cells"] if cell["step"] == step["name"]]
        table = ResultTable(step["name"], step["title"] or step["name"], seeds=len({cell["seed"] for cell in cells}))
        common = self._common_warnings()
        for cell in cells:
            kind = report_class(cell["kind"])
            if not issubclass(kind, MeasuredReport):
                continue
            labels = cell["varied"] or ({} if kind.row_headers else {"step": cell["step"]})
            table.headers = [*labels, *kind.row_headers]
            absence = "failed" if cell["status"] == "failed" else "not run"
            for row in kind.reserve_rows(table, tuple(labels.values()), cell, absence):
                table.warn(row, _obstacles(cell) + common)
            if "summary" in cell:
                kind(cell["summary"]).add_to(table, labels)
        table.warnings = unique(_cell_warnings(cells) + (common if table.rows else []))
        if published := step["published"]:
            table.source = published["source"]
            for row in list(table.rows):
                values = published["rows"].get(" / ".join(row), ())
                for column, value in zip(published["columns"], values, strict=False):
                    table.at(row, column).published = value
        return table

    def _common_warnings(self) -> list[str]:
        """Those given as the models and data were opened, which bear on any step. The rest are about one cell."""
        study = self.summary
        reasons = [text for cell in study["cells"] for text in (cell.get("reason"), *cell["absent"].values()) if text]
        endings = (*reasons, *study.get("housekeeping", ()))
        return [text for text in study["warnings"] if not text.endswith(endings)]

    @staticmethod
    def sweep_chart(table: ResultTable, swept: str) -> str | None:
        """The table against the swept value, if that is a number."""
        if not (lines := _sweep_lines(table, swept)):
            return None
        figure = charts.percent_plot(table.all_conditions()["metric"], table.setting(), charts.plain(swept))
        (axes,) = figure.axes
        for key, points in lines.items():
            distinctive = [part for index, part in enumerate(key) if any(other[index] != part for other in lines)]
            places, entries = zip(*sorted(points, key=lambda point: point[0]), strict=True)
            label = charts.plain(", ".join(distinctive) or key[-1])
            label += ", white-box" if any(entry.quantity.white_box for entry in entries) else ""
            (line,) = axes.plot(places, [100 * entry.value for entry in entries], ".-", label=label)
            charts.band(axes, places, [entry.interval for entry in entries], line.get_color())
        charts.legend_below(figure)
        return charts.embedded(figure)


def _sweep_lines(table: ResultTable, swept: str) -> dict[Labels, list[tuple[float, Entry]]]:
    """A line for each column, and for each row that differs in more than the swept value."""
    lines: dict[Labels, list[tuple[float, Entry]]] = {}
    for labels, conditions in table.conditions.items():
        others = list(labels)
        value = others.pop(table.headers.index(swept))
        try:
            place = float(Fraction(value))
        except (ValueError, ZeroDivisionError):
            return {}
        others = [label.replace(f"={value}", "") for label in others]
        for column, entry in table.rows[labels].items():
            if entry.values and not entry.is_difference:
                lines.setdefault((*others, conditions["metric"], column), []).append((place, entry))
    return lines


def _obstacles(cell: Summary) -> list[str]:
    """Why some or all of a cell was not run."""
    absences = [f"{name} is not available. {reason}" for name, reason in cell["absent"].items()]
    if cell["status"] == "failed":
        return [*absences, f"Seed {cell['seed']} failed: {cell['reason']}"]
    return absences or ([cell["reason"]] if "reason" in cell else [])


def _cell_warnings(cells: list[Summary]) -> list[str]:
    """Each once, and after the labels of its cells unless it holds for all."""
    affected: dict[str, set[str]] = {}
    for cell in cells:
        caveats = report_of(cell["summary"]).caveats() if "summary" in cell else []
        for text in _obstacles(cell) + caveats:
            affected.setdefault(text, set()).add(" ".join(cell["varied"].values()))
    every = {" ".join(cell["varied"].values()) for cell in cells}
    return [text if names == every else f"{', '.join(sorted(names))}: {text}" for text, names in affected.items()]


class PlanReport(Report):
    """A dry run: the cells that the study would run, and how long they may take."""

    def terminal(self) -> list[Printed]:
        rows = [
            [
                cell["step"],
                cell["kind"],
                _about(cell),
                str(cell["seed"]),
                str(cell["images"]),
                _duration(cell["seconds"]),
            ]
            for cell in self.summary["cells"]
        ]
        return [
            [["Step", "Kind", "Cell", "Seed", "Images", "Estimate"], *rows],
            f"{len(rows)} cells, with a rough estimate of {_duration(self.summary['seconds'])} on this machine.",
        ]


def _about(cell: Summary) -> str:
    varied = [f"{key} {value}" for key, value in cell["varied"].items()]
    sizes = [f"{len(cell[key])} {key}" for key in ("sources", "attacks", "targets") if key in cell]
    lacking = [f"{len(cell['needs'])} models need your own files"] if cell["needs"] else []
    return ", ".join(varied + sizes + lacking)


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
