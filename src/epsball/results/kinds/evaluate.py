"""`evaluate`: robust accuracy at one or more budgets, and what each stage of the suite found."""

from collections.abc import Iterator

from epsball.results.kinds.base import MeasuredReport, Printed, Summary
from epsball.results.report import charts
from epsball.results.report.layout import Measurement, Quantity, amount, percent, with_interval


class EvaluationReport(MeasuredReport):
    template = "evaluate.html"

    def conditions(self) -> dict[str, str]:
        run = self.summary
        budgets = ", ".join(point["eps_label"] for point in run["curve"])
        return {"metric": self.accuracy_name(), "suite": run["suite"], "norm": run["norm"], "eps": budgets}

    def measurements(self) -> Iterator[Measurement]:
        run = self.summary
        yield self.clean_accuracy()
        for point in run["curve"]:
            if point["eps"] > 0:
                yield Measurement(
                    f"Robust at {point['eps_label']}",
                    Quantity(
                        f"robust {self.accuracy_name()}", run["suite"], run["norm"], point["eps"], point["eps_label"]
                    ),
                    point["robust_accuracy"],
                    run["images"],
                    no_answer=run.get("no_answer") if point["eps"] == run["eps"] else None,
                )

    def figures(self) -> list[Printed]:
        run = self.summary
        stages = [
            [
                stage["name"],
                self.budget_of(stage),
                str(stage["standing"]),
                str(stage["found"]),
                f"{stage['seconds']:.1f}",
            ]
            for stage in run["stages"]
        ]
        stage_table = [["Stage", "eps", "Standing", "Broken", "Seconds"], *stages]
        clean = with_interval(run["clean_accuracy"], run["clean_interval"]) if run["labelled"] else "no labels"
        return [
            *([stage_table] if stages else []),
            f"{run['images']} images, {run['norm']}, {run['suite']} suite; 95% intervals in brackets",
            f"Clean accuracy: {clean}",
            *(
                f"Robust accuracy at {point['eps_label']}: {with_interval(point['robust_accuracy'], point['interval'])}"
                for point in run["curve"]
            ),
            *(
                f"Alone, {stage['name']} adds {stage['alone']} broken images at {self.budget_of(stage)}"
                for stage in self.users_stages()
            ),
            *self.benchmark_lines(),
            *self.no_answer_lines(),
        ]

    def benchmark_lines(self) -> list[str]:
        listed = self.summary.get("benchmark")
        if not listed or listed["robust_accuracy"] is None:
            return []
        return [
            f"{listed['name']}, on all its test images: {percent(listed['clean_accuracy'])} clean, and "
            f"{percent(listed['robust_accuracy'])} robust at {amount(listed['eps'], listed['norm'])}"
        ]

    def users_stages(self) -> list[Summary]:
        return [stage for stage in self.summary["stages"] if stage.get("alone") is not None]

    def budget_of(self, stage: Summary) -> str:
        return next(str(point["eps_label"]) for point in self.summary["curve"] if point["eps"] == stage["eps"])

    def accuracy_curve(self) -> str:
        run = self.summary
        clean = {
            "eps": 0,
            "eps_label": "0",
            "robust_accuracy": run["clean_accuracy"],
            "interval": run["clean_interval"],
        }
        points = [clean, *(point for point in run["curve"] if point["eps"] > 0)]
        budgets = [point["eps"] for point in points]
        figure = charts.percent_plot(self.accuracy_name(), self.setting(), f"eps ({run['norm']})")
        (axes,) = figure.axes
        charts.band(axes, budgets, [point["interval"] for point in points], charts.BLUE)
        axes.plot(budgets, [100 * point["robust_accuracy"] for point in points], "o-", color=charts.BLUE, clip_on=False)
        axes.set_xticks(budgets, [point["eps_label"] for point in points], rotation=45 if len(points) > 6 else 0)
        return charts.embedded(figure)
