"""`train`: a model before and after training, and its learning curves."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from epsball.results.kinds.base import MeasuredReport, Printed
from epsball.results.report import charts
from epsball.results.report.layout import Measurement, Quantity, points, with_interval

_CURVES = (
    ("clean_accuracy", "Clean", "#777"),
    ("fgsm_accuracy", "FGSM", "#e09b00"),
    ("pgd_accuracy", "Robust", charts.BLUE),
)


class TrainingReport(MeasuredReport):
    template = "train.html"

    def conditions(self) -> dict[str, str]:
        return {
            "metric": f"{self.accuracy_name()} before and after training",
            "attack": self.summary["training_attack"],
            "suite": self.summary["suite"],
            **self.budget(),
        }

    def measurements(self) -> Iterator[Measurement]:
        run = self.summary
        images = run["images"]
        for column, key, quantity in (
            ("Clean", "clean", Quantity("clean accuracy")),
            ("Attacked", "attacked", self.under_attack(f"accuracy under the attack of {run['training_attack']}")),
            ("Strong suite", "robust", self.under_attack("robust accuracy", run["suite"])),
        ):
            before = replace(quantity, metric=f"{quantity.metric} before training")
            yield Measurement(f"{column} before", before, run["before"][f"{key}_accuracy"], images)
            no_answer = run.get("no_answer") if key == "robust" else None
            yield Measurement(column, quantity, run[f"{key}_accuracy"], images, no_answer=no_answer)
            yield Measurement(
                f"{column} change",
                replace(quantity, metric=f"change in {quantity.metric}"),
                run["changes"][key]["difference"],
                images,
                is_difference=True,
                interval=run["changes"][key].get("interval"),
            )
        if "generated_accuracy" in run:
            agreement = Quantity("agreement with its earlier labels on generated images")
            yield Measurement("Generated", agreement, run["generated_accuracy"], run["unseen_generated_images"])

    def comparisons(self) -> list[tuple[str, str, str]]:
        """Each row of the before-and-after table: its title, its key in "changes", and the key of its interval."""
        return [
            ("Clean", "clean", "clean_interval"),
            (f"Under the attack of {self.summary['training_attack']}", "attacked", "attacked_interval"),
            ("Under the strong suite", "robust", "interval"),
        ]

    def figures(self) -> list[Printed]:
        run = self.summary
        table = [["Accuracy (95% interval)", "Before", "After", "Difference"]]
        for title, key, interval in self.comparisons():
            sides = [with_interval(side[f"{key}_accuracy"], side[interval]) for side in (run["before"], run)]
            table.append([title, *sides, points(run["changes"][key]["difference"])])
        return [f"Kept {self.kept()}. Tested with {self.setting()}", table, *self.no_answer_lines()]

    def kept(self) -> str:
        return f"epoch {epoch}" if (epoch := self.summary["kept_epoch"]) else "the starting weights"

    def trade_off(self) -> str:
        """Robust against clean accuracy, for the epochs that were checked at the last phase's budget."""
        run = self.summary
        phases = run["plan"]["phases"]
        epochs = run["history"][sum(phase["epochs"] for phase in phases[:-1]) :]
        figure = charts.percent_plot(
            "robust accuracy", f"{run['held_out_images']} held-out images", "Clean accuracy (%)"
        )
        (axes,) = figure.axes
        places = {row["epoch"]: (100 * row["clean_accuracy"], 100 * row["pgd_accuracy"]) for row in epochs}
        axes.plot(*zip(*places.values(), strict=True), ".-", color="#777", linewidth=0.6, label="Epochs")
        for epoch in {min(places), max(places)}:
            axes.annotate(f"epoch {epoch}", places[epoch], xytext=(6, 6), textcoords="offset points", fontsize=8)
        if run["kept_epoch"] in places:
            axes.plot(*places[run["kept_epoch"]], "o", color=charts.BLUE, label="Kept")
        if "least_clean_accuracy" in run:
            axes.axvline(100 * run["least_clean_accuracy"], color="#e09b00", linestyle=":", label="Your limit")
        axes.margins(x=0.15)
        axes.legend(frameon=False, ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))
        return charts.embedded(figure)

    def learning_curves(self) -> str:
        run = self.summary
        history = run["history"]
        budgets = {phase["eps"] for phase in run["plan"]["phases"]}
        budget = f"eps {run['eps_label']}" if len(budgets) == 1 else "each phase at its own eps"
        figure = charts.percent_plot(
            "accuracy", f"{run['norm']}, {budget}, {run['held_out_images']} held-out images", "Epoch"
        )
        (axes,) = figure.axes
        epochs = [row["epoch"] for row in history]
        for key, label, colour in _CURVES:
            axes.plot(epochs, [100 * row[key] for row in history], ".-", color=colour, label=label)
        for before, row in pairwise(history):
            if row["phase"] != before["phase"]:
                axes.axvline(row["epoch"] - 0.5, color="#bbb", linewidth=1)
        axes.axvline(run["kept_epoch"], color=charts.BLUE, linestyle=":", label="Kept")
        axes.locator_params("x", integer=True)
        axes.legend(frameon=False, ncols=4, loc="lower center", bbox_to_anchor=(0.5, 1))
        return charts.embedded(figure)
