"""Plots, embedded in the page as SVG."""

import base64
import io
import math
import textwrap
from fractions import Fraction
from itertools import pairwise
from statistics import fmean
from typing import TYPE_CHECKING, Any

from epsball.results.report.layout import Figure, FigureTable
from epsball.results.report.readings import accuracy_name, setting, success, success_name
from epsball.runtime.messages import one_line

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BLUE = "#1558b0"


def accuracy_curve(run: dict[str, Any]) -> str:
    clean = {"eps": 0, "eps_label": "0", "robust_accuracy": run["clean_accuracy"], "interval": run["clean_interval"]}
    points = [clean, *(point for point in run["curve"] if point["eps"] > 0)]
    budgets = [point["eps"] for point in points]
    axes = _percent_axes(f"eps ({run['norm']})", accuracy_name(run), setting(run))
    lows, highs = ([100 * point["interval"][end] for point in points] for end in (0, 1))
    axes.fill_between(budgets, lows, highs, color=_BLUE, alpha=0.15, linewidth=0)
    axes.plot(budgets, [100 * point["robust_accuracy"] for point in points], "o-", color=_BLUE, clip_on=False)
    axes.set_xticks(budgets, [point["eps_label"] for point in points], rotation=45 if len(points) > 6 else 0)
    return _data_url(axes)


def learning_curves(run: dict[str, Any]) -> str:
    history = run["history"]
    budgets = {phase["eps"] for phase in run["plan"]["phases"]}
    budget = f"eps {run['eps_label']}" if len(budgets) == 1 else "each phase at its own eps"
    axes = _percent_axes("Epoch", "accuracy", f"{run['norm']}, {budget}, {run['held_out_images']} held-out images")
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


def rate_against_cost(run: dict[str, Any], rows: list[list[dict[str, Any]]]) -> str:
    """A row with no rate is left out, and one that rests on white-box cells says so."""
    by_passes = _percent_axes("Passes per image", success_name(run), setting(run), panels=2)
    by_time = by_passes.figure.axes[1]
    by_time.set_xlabel("Seconds for all images")
    several_sources = len({row[0]["source"] for row in rows}) > 1
    for index, row in enumerate(rows):
        others = [cell for cell in row if not cell["white_box"]]
        rates = [rate for rate, _ in map(success, others or row) if rate is not None]
        if not rates:
            continue
        rate = 100 * fmean(rates)
        label = _plain(row[0]["attack"] + (f" from {row[0]['source']}" if several_sources else ""))
        label += "" if others else ", white-box"
        style: dict[str, Any] = {"marker": "os^Dv"[index // 10 % 5], "color": f"C{index % 10}", "clip_on": False}
        by_passes.plot(row[0]["passes"], rate, linestyle="", label=label, **style)
        by_time.plot(row[0]["seconds"], rate, linestyle="", **style)
    for axes in (by_passes, by_time):
        axes.set_xlim(0, 1.1 * axes.get_xlim()[1])
    _legend_below(by_passes, len(by_passes.lines))
    return _data_url(by_passes)


def sweep(table: FigureTable, swept: list[str]) -> str | None:
    """A line for each column, and for each row that differs in more than the first swept value, if that is a number."""
    if not table.conditions:
        return None
    at, lines = table.headers.index(swept[0]), dict[tuple[str, ...], list[tuple[float, Figure]]]()
    for labels, row in table.rows.items():
        try:
            across = float(Fraction(labels[at]))
        except (ValueError, ZeroDivisionError):
            return None
        others = [label.replace(f"={labels[at]}", "") for index, label in enumerate(labels) if index != at]
        metric = table.conditions.get(labels, {}).get("metric", "")
        for column, figure in row.items():
            if figure.values and not figure.signed:
                lines.setdefault((*others, metric, column), []).append((across, figure))
    axes = _percent_axes(_plain(swept[0]), table.all_conditions()["metric"], table.setting())
    for key, points in lines.items():
        label = ", ".join(part for index, part in enumerate(key) if len({other[index] for other in lines}) > 1)
        places, figures = zip(*sorted(points, key=lambda point: point[0]), strict=True)
        label = _plain(label or key[-1]) + (", white-box" if any(one.measure.white_box for one in figures) else "")
        (line,) = axes.plot(places, [100 * one.value for one in figures], ".-", label=label)
        lows, highs = ([100 * one.interval[end] for one in figures] for end in (0, 1))
        axes.fill_between(places, lows, highs, color=line.get_color(), alpha=0.12, linewidth=0)
    _legend_below(axes, len(lines))
    return _data_url(axes) if lines else None


def _plain(text: str, most: int = 60) -> str:
    """matplotlib takes dollars for mathematics, and hides a label that starts with an underscore."""
    text = one_line(text)
    return " " + (text if len(text) <= most else f"{text[: most - 3]}...").replace("$", r"\$")


def _legend_below(axes: "Axes", entries: int) -> None:
    if entries:
        figure = axes.get_figure(root=True)
        assert figure is not None
        figure.set_figheight(figure.get_figheight() + 0.2 * math.ceil(entries / 2))
        figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=8)


def _percent_axes(across: str, metric: str, title: str, panels: int = 1) -> "Axes":
    """The first of the panels."""
    from matplotlib.figure import Figure  # slow to import, and many reports have no plot

    every = Figure((4.4 + 2 * panels, 3.2), layout="constrained").subplots(1, panels, sharey=True, squeeze=False)[0]
    for axes in every:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", color="#e3e3e3")
    first: Axes = every[0]
    first.set(xlabel=across, ylabel=textwrap.fill(f"{metric.capitalize()} (%)", 30), ylim=(0, 100))
    first.figure.suptitle(_plain(title, 100), fontsize=9, color="#5a5a5a")
    return first


def _data_url(axes: "Axes") -> str:
    buffer, figure = io.BytesIO(), axes.get_figure(root=True)
    assert figure is not None
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"
