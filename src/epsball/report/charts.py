"""Plots, embedded in the page as SVG."""

import base64
import io
from itertools import pairwise
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BLUE = "#1558b0"


def accuracy_curve(run: dict[str, Any]) -> str:
    clean = {"eps": 0, "eps_label": "0", "robust_accuracy": run["clean_accuracy"], "interval": run["clean_interval"]}
    points = [clean, *(point for point in run["curve"] if point["eps"] > 0)]
    budgets = [point["eps"] for point in points]
    axes = _percent_axes(f"eps ({run['norm']})")
    lows, highs = ([100 * point["interval"][end] for point in points] for end in (0, 1))
    axes.fill_between(budgets, lows, highs, color=_BLUE, alpha=0.15, linewidth=0)
    axes.plot(budgets, [100 * point["robust_accuracy"] for point in points], "o-", color=_BLUE, clip_on=False)
    axes.set_xticks(budgets, [point["eps_label"] for point in points], rotation=45 if len(points) > 6 else 0)
    return _data_url(axes)


def learning_curves(run: dict[str, Any]) -> str:
    history, axes = run["history"], _percent_axes("Epoch")
    epochs = [row["epoch"] for row in history]
    for name, label, colour in (("clean", "Clean", "#777"), ("fgsm", "FGSM", "#e09b00"), ("pgd", "Multi-step", _BLUE)):
        axes.plot(epochs, [100 * row[f"{name}_accuracy"] for row in history], ".-", color=colour, label=label)
    for before, row in pairwise(history):
        if row["phase"] != before["phase"]:
            axes.axvline(row["epoch"] - 0.5, color="#bbb", linewidth=1)
    axes.axvline(run["kept_epoch"], color=_BLUE, linestyle=":", label="Kept")
    axes.locator_params("x", integer=True)
    axes.legend(frameon=False, ncols=4, loc="lower center", bbox_to_anchor=(0.5, 1))
    return _data_url(axes)


def _percent_axes(across: str) -> "Axes":
    from matplotlib.figure import Figure  # slow to import, and most reports have no plot

    axes = Figure((6.4, 3.2), layout="constrained").add_subplot(xlabel=across, ylabel="Accuracy (%)", ylim=(0, 100))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e3e3e3")
    return axes


def _data_url(axes: "Axes") -> str:
    buffer, figure = io.BytesIO(), axes.get_figure(root=True)
    assert figure is not None
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"
