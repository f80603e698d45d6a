"""`compare`: results on the same images, each set against the first."""

from epsball.results.kinds.base import Printed, Report, Summary
from epsball.results.report import charts
from epsball.results.report.layout import Measurement, Quantity, ResultTable, amount, amount_span, percent, points, span


class ComparisonReport(Report):
    template = "compare.html"

    @property
    def first(self) -> str:
        return str(self.summary["runs"][0]["name"])

    def setting(self) -> str:
        return f"{self.summary['images']} images, {self.summary['norm']}, {self.summary['method']}"

    def tables(self) -> list[ResultTable]:
        run = self.summary
        table = ResultTable("compare", headers=["result"], warnings=self.caveats())
        for entry in run["differences"]:
            if entry["measure"] == "median":
                continue
            quantity = Quantity(entry["measure"].replace("_", " "), "", run["norm"], entry["eps"])
            for name, value, interval in (
                (self.first, entry["first"], None),
                (entry["run"], entry["other"], None),
                (f"{entry['run']} less {self.first}", entry["difference"], entry["interval"]),
            ):
                cell = table.at((name,), self.measure(entry))
                if not cell.values:
                    cell.add(Measurement("", quantity, value, run["images"], {}, None, interval is not None, interval))
                table.conditions[name,] = {"metric": self.accuracy_name(), "norm": run["norm"]}
                table.warn((name,), self.caveats())
        return [table]

    def figures(self) -> list[Printed]:
        printed: list[Printed] = [f"{self.setting()}; paired 95% intervals in brackets"]
        for other in self.summary["runs"][1:]:
            name = other["name"]
            printed.append([["Measure", self.first, name, "Difference", "Verdict"], *self.rows_for(name)])
            printed.append(f"Images that got worse in {name}: {len(self.worse_in(name))}")
        return printed

    def rows_for(self, name: str) -> list[list[str]]:
        entries = (entry for entry in self.summary["differences"] if entry["run"] == name)
        return [[self.measure(entry), *self._values(entry), _verdict(entry)] for entry in entries]

    def worse_in(self, name: str) -> list[Summary]:
        return [entry for entry in self.summary["worse"] if entry["run"] == name]

    def measure(self, entry: Summary) -> str:
        if entry["measure"] == "robust_accuracy":
            return f"{self.accuracy_name().capitalize()} at {amount(entry['eps'], self.summary['norm'])}"
        return "Median distance" if entry["measure"] == "median" else "Clean accuracy"

    def fate(self, breaks_at: float | None) -> str:
        if breaks_at is None:
            return "not broken"
        if breaks_at == 0:
            return "at its target when clean" if self.summary["targeted"] else "wrong when clean"
        return f"broken at {amount(breaks_at, self.summary['norm'])}"

    def accuracy_curves(self) -> str:
        runs = self.summary["runs"]
        curves = {run["name"]: run["curve"] for run in runs}
        return charts.accuracy_curves(
            curves, self.accuracy_name(), self.setting(), self.summary["norm"], "median" in runs[0]
        )

    def _values(self, entry: Summary) -> list[str]:
        if entry["measure"] != "median":
            change = f"{points(entry['difference'])} ({span(entry['interval'])})"
            return [percent(entry["first"]), percent(entry["other"]), change]
        norm = self.summary["norm"]
        change = "unknown"
        if None not in (entry["difference"], *entry["interval"]):
            sign = "+" if entry["difference"] > 0 else ""
            change = f"{sign}{amount(entry['difference'], norm)} ({amount_span(entry['interval'], norm)})"
        return [amount(entry["first"], norm), amount(entry["other"], norm), change]


def _verdict(entry: Summary) -> str:
    low, high = entry["interval"]
    if low is not None and low > 0:
        return "better"
    return "worse" if high is not None and high < 0 else "not shown to differ"
