"""`distance`: the smallest change for each image, as a median and as accuracy against the budget."""

from collections.abc import Iterator

from epsball.results.kinds.base import MeasuredReport, Printed
from epsball.results.report import charts
from epsball.results.report.layout import Measurement, Quantity, amount, amount_span, with_interval


class DistanceReport(MeasuredReport):
    template = "distance.html"

    def conditions(self) -> dict[str, str]:
        return {"metric": self.accuracy_name(), "attack": self.summary["attack"], "norm": self.summary["norm"]}

    def measurements(self) -> Iterator[Measurement]:
        run = self.summary
        yield self.clean_accuracy()
        for point in run["budgets"]:
            label = amount(point["eps"], run["norm"])
            quantity = Quantity(f"robust {self.accuracy_name()}", "", run["norm"], point["eps"], label)
            yield Measurement(f"At {label}", quantity, point["robust_accuracy"], run["images"])

    def figures(self) -> list[Printed]:
        run, norm = self.summary, self.summary["norm"]
        if not run["images"]:
            return ["No images"]
        clean = with_interval(run["clean_accuracy"], run["clean_interval"]) if run["labelled"] else "no labels"
        median, mean = (amount(run[key], norm) for key in ("median_when_right", "mean_when_right"))
        return [
            f"{run['images']} images, {norm}, by {run['attack']}; 95% intervals in brackets",
            f"Clean accuracy: {clean}",
            f"Median distance: {amount(run['median'], norm)} ({amount_span(run['median_interval'], norm)})",
            *([f"Of the images that need a change: median {median}, mean {mean}"] if run["mean_when_right"] else []),
            *(
                f"{self.accuracy_name().capitalize()} at {amount(point['eps'], norm)}: "
                f"{with_interval(point['robust_accuracy'], point['interval'])}"
                for point in run["budgets"]
            ),
        ]

    def classes(self) -> list[dict[str, object]]:
        """Most fragile first."""
        return sorted(self.summary["classes"], key=lambda row: (row["median"] is None, row["median"] or 0))

    def accuracy_curve(self) -> str:
        curves = {"": self.summary["curve"]}
        return charts.accuracy_curves(curves, self.accuracy_name(), self.setting(), self.summary["norm"], True)
