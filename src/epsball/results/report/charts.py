"""What the plots of all kinds of result share. They are embedded in the page as SVG."""

import io
import math
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from epsball.results.report.pictures import data_url
from epsball.runtime.messages import one_line

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

BLUE = "#1558b0"


def percent_plot(metric: str, title: str, *x_labels: str) -> "Figure":
    """A panel for each label, side by side, from 0 to 100%."""
    from matplotlib.figure import Figure  # slow to import, and many reports have no plot

    figure = Figure((4.4 + 2 * len(x_labels), 3.2), layout="constrained")
    figure.subplots(1, len(x_labels), sharey=True)
    for axes, label in zip(figure.axes, x_labels, strict=True):
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", color="#e3e3e3")
        axes.set_xlabel(label)
    figure.axes[0].set(ylabel=textwrap.fill(f"{metric.capitalize()} (%)", 30), ylim=(0, 100))
    figure.suptitle(plain(title, 100), fontsize=9, color="#5a5a5a")
    return figure


def band(
    axes: "Axes", places: Sequence[float], intervals: Sequence[Sequence[float]], colour: Any, step: Any = None
) -> None:
    """Shades the intervals of a line of rates."""
    lows, highs = 100 * np.transpose(intervals)
    axes.fill_between(places, lows, highs, color=colour, alpha=0.15, linewidth=0, step=step)


def accuracy_curves(curves: dict[str, list[dict[str, Any]]], metric: str, title: str, norm: str, steps: bool) -> str:
    """Each with its band. With `steps` they are known at every budget, and otherwise only at their points."""
    scale = 255 if norm == "linf" else 1
    figure = percent_plot(metric, title, f"eps ({norm}{', in 255ths' if scale > 1 else ''})")
    (axes,) = figure.axes
    for index, (name, points) in enumerate(curves.items()):
        budgets = [scale * point["eps"] for point in points]
        colour = f"C{index}" if index else BLUE
        band(axes, budgets, [point["interval"] for point in points], colour, "post" if steps else None)
        style: dict[str, Any] = {"drawstyle": "steps-post"} if steps else {"marker": "o"}
        rates = [100 * point["robust_accuracy"] for point in points]
        axes.plot(budgets, rates, color=colour, label=plain(name), clip_on=False, **style)
    axes.set_xlim(left=0)
    if len(curves) > 1:
        legend_below(figure)
    return embedded(figure)


def plain(text: str, most: int = 60) -> str:
    """matplotlib takes dollars for mathematics, and hides a label that starts with an underscore."""
    text = one_line(text)
    return " " + (text if len(text) <= most else f"{text[: most - 3]}...").replace("$", r"\$")


def legend_below(figure: "Figure") -> None:
    if entries := len(figure.axes[0].lines):
        figure.set_figheight(figure.get_figheight() + 0.2 * math.ceil(entries / 2))
        figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=8)


def embedded(figure: "Figure") -> str:
    figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None})
    return data_url(buffer, "svg+xml")
