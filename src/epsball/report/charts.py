"""Plots, embedded in the page as SVG."""

import base64
import io
import math
from fractions import Fraction
from itertools import pairwise
from statistics import fmean
from typing import TYPE_CHECKING, Any

from epsball.report.sheets import Figure, Sheet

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


def rate_against_cost(rows: list[list[dict[str, Any]]]) -> str:
    by_passes = _percent_axes("Passes per image", "Fooling rate (%)", panels=2)
    by_time = by_passes.figure.axes[1]
    by_time.set_xlabel("Seconds for all images")
    several_sources = len({row[0]["source"] for row in rows}) > 1
    for index, row in enumerate(rows):
        cells = [cell for cell in row if not cell["white_box"]] or row
        rate = 100 * fmean(cell["fooling_rate"] or 0 for cell in cells)
        label = row[0]["attack"] + (f" from {row[0]['source']}" if several_sources else "")
        style: dict[str, Any] = {"marker": "os^Dv"[index // 10 % 5], "color": f"C{index % 10}", "clip_on": False}
        by_passes.plot(row[0]["passes"], rate, linestyle="", label=_plain(label), **style)
        by_time.plot(row[0]["seconds"], rate, linestyle="", **style)
    for axes in (by_passes, by_time):
        axes.set_xlim(0, 1.1 * axes.get_xlim()[1])
    _legend_below(by_passes, len(rows))
    return _data_url(by_passes)


def sweep(sheet: Sheet, swept: list[str]) -> str | None:
    """A line for each column, and for each row that differs in more than the first swept value, if that is a number."""
    at, lines = sheet.headers.index(swept[0]), dict[tuple[str, ...], list[tuple[float, Figure]]]()
    for labels, row in sheet.rows.items():
        try:
            across = float(Fraction(labels[at]))
        except (ValueError, ZeroDivisionError):
            return None
        others = [label.replace(f"={labels[at]}", "") for index, label in enumerate(labels) if index != at]
        for column, figure in row.items():
            if figure.values and not figure.signed:
                lines.setdefault((*others, column), []).append((across, figure))
    axes = _percent_axes(_plain(swept[0]), "%")
    for key, points in lines.items():
        label = ", ".join(part for index, part in enumerate(key) if len({other[index] for other in lines}) > 1)
        places, figures = zip(*sorted(points, key=lambda point: point[0]), strict=True)
        (line,) = axes.plot(places, [100 * one.value for one in figures], ".-", label=_plain(label or key[-1]))
        lows, highs = ([100 * one.interval[end] for one in figures] for end in (0, 1))
        axes.fill_between(places, lows, highs, color=line.get_color(), alpha=0.12, linewidth=0)
    _legend_below(axes, len(lines))
    return _data_url(axes) if lines else None


def _plain(text: str) -> str:
    """matplotlib takes dollars for mathematics, and hides a label that starts with an underscore."""
    return " " + (text if len(text) <= 60 else f"{text[:57]}...").replace("$", r"\$")


def _legend_below(axes: "Axes", entries: int) -> None:
    if entries:
        figure = axes.get_figure(root=True)
        assert figure is not None
        figure.set_figheight(figure.get_figheight() + 0.2 * math.ceil(entries / 2))
        figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=8)


def _percent_axes(across: str, up: str = "Accuracy (%)", panels: int = 1) -> "Axes":
    """The first of the panels."""
    from matplotlib.figure import Figure  # slow to import, and many reports have no plot

    every = Figure((4.4 + 2 * panels, 3.2), layout="constrained").subplots(1, panels, sharey=True, squeeze=False)[0]
    for axes in every:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", color="#e3e3e3")
    first: Axes = every[0]
    first.set(xlabel=across, ylabel=up, ylim=(0, 100))
    return first


def _data_url(axes: "Axes") -> str:
    buffer, figure = io.BytesIO(), axes.get_figure(root=True)
    assert figure is not None
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"
