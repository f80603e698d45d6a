"""The figures that follow from each image's distance."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from epsball.core.stats import median, median_interval, share, wilson
from epsball.core.threats import LEVELS

_CURVE_POINTS = 200

Distances = NDArray[np.floating[Any]]


def summarise(rows: pd.DataFrame, norm: str, class_names: Sequence[str] | None) -> dict[str, Any]:
    distances = rows.distance.to_numpy()
    is_right = (rows.clean_prediction == rows.label).to_numpy()
    changed = distances[distances > 0]
    found = changed[np.isfinite(changed)]
    return {
        "images": len(rows),
        "clean_accuracy": share(int(is_right.sum()), len(rows)),
        "clean_interval": wilson(int(is_right.sum()), len(rows)),
        **medians(distances),
        "median_when_right": finite(median(changed)),
        "mean_when_right": float(found.mean()) if len(found) else None,
        "not_found": len(changed) - len(found),
        "curve": curve(distances, steps_of(distances)),
        "budgets": curve(distances, round_budgets(distances, norm)),
        "classes": [
            {
                "class": int(label),
                "name": class_names[label] if class_names else str(label),
                "images": len(members),
                "clean_accuracy": float((members.clean_prediction == label).mean()),
                **medians(members.distance.to_numpy()),
            }
            for label, members in rows.groupby("label")
        ],
    }


def medians(distances: Distances) -> dict[str, Any]:
    return {"median": finite(median(distances)), "median_interval": [*map(finite, median_interval(distances))]}


def finite(value: float) -> float | None:
    """JSON has no infinity."""
    return value if math.isfinite(value) else None


def stands(distances: Distances, eps: float) -> NDArray[np.bool]:
    """Which images no known change within the budget can break. Floats put 8 levels a little above 8 / 255."""
    return distances > eps * (1 + 1e-5)


def curve(distances: Distances, budgets: Sequence[float]) -> list[dict[str, Any]]:
    counts = [int(stands(distances, eps).sum()) for eps in budgets]
    total = len(distances)
    return [
        {"eps": eps, "robust": count, "robust_accuracy": share(count, total), "interval": wilson(count, total)}
        for eps, count in zip(budgets, counts, strict=True)
    ]


def steps_of(distances: Distances) -> list[float]:
    """The budgets at which accuracy falls, or an even sample of them."""
    steps = np.unique(np.concatenate([[0.0], distances[np.isfinite(distances)]]))
    chosen = np.linspace(0, len(steps) - 1, min(len(steps), _CURVE_POINTS)).round().astype(int)
    return [float(step) for step in steps[chosen]]


def round_budgets(distances: Distances, norm: str) -> list[float]:
    """Near the quartiles of the changes that were found, to two digits. Under linf those are of levels."""
    unit = LEVELS if norm == "linf" else 1
    found = distances[(distances > 0) & np.isfinite(distances)]
    if len(found) == 0:
        return []
    quartiles = np.quantile(found, [0.25, 0.5, 0.75], method="lower")
    return sorted({float(f"{quartile * unit:.2g}") / unit for quartile in quartiles})
