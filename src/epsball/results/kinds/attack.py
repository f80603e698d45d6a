"""`attack`: one attack on one model."""

from collections.abc import Iterator
from dataclasses import replace

from epsball.results.kinds.base import Printed
from epsball.results.kinds.transfer import FoolingReport, success
from epsball.results.report.layout import Labels, Measurement, ResultTable, percent, with_interval


class AttackReport(FoolingReport):
    template = "attack.html"

    def conditions(self) -> dict[str, str]:
        metric = self.accuracy_name() + (" and targeted success rate" if self.is_targeted() else "")
        return {"metric": metric, "attack": self.summary["cells"][0]["attack"], **self.budget()}

    def measurements(self) -> Iterator[Measurement]:
        run = self.summary
        (cell,) = run["cells"]
        attacked = self.under_attack(f"{self.accuracy_name()} under {cell['attack']}", white_box=cell["white_box"])
        yield self.clean_accuracy()
        yield Measurement("Attacked", attacked, run["robust_accuracy"], run["images"], no_answer=run.get("no_answer"))
        if self.is_targeted():
            yield Measurement("Targeted success", replace(attacked, metric=self.success_name()), *success(cell))

    def row_for(self, measurement: Measurement, table: ResultTable, labels: dict[str, str]) -> Labels:
        """Where a study varies the attack, the row shows the one that ran."""
        (cell,) = self.summary["cells"]
        row = tuple(labels.values())
        if "attack" in labels and cell.get("asked", cell["attack"]) != cell["attack"]:
            table.ran_as[row] = tuple((labels | {"attack": cell["attack"]}).values())
        return row

    def figures(self) -> list[Printed]:
        run = self.summary
        clean = f"Clean accuracy {percent(run['clean_accuracy'])}, error rate {percent(run['error_rate'])}"
        attacked = with_interval(run["robust_accuracy"], run["interval"])
        return [
            *super().figures(),
            *([clean] if run["labelled"] else []),
            f"{self.accuracy_name().capitalize()} under this attack {attacked}, of all {run['images']} images",
        ]
