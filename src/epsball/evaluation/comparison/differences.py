"""Paired differences between results on the same images."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from epsball.core.stats import mcnemar, median, paired_interval, paired_median_interval, wilson
from epsball.evaluation.comparison.runs import Run, shared_budgets
from epsball.evaluation.distance.summary import curve, finite, medians, round_budgets, stands, steps_of
from epsball.runtime.messages import warn

_NOISE = 0.01
"""A search is not exact, so a distance that falls by less than this share is not called worse."""


def compared(runs: Sequence[Run]) -> tuple[pd.DataFrame, dict[str, Any]]:
    first, *others = runs
    shared = shared_budgets(runs)
    budgets = shared or round_budgets(np.concatenate([run.rows.breaks_at for run in runs]), first.summary["norm"])
    budgets = [eps for eps in budgets if eps > 0]
    for run in runs:
        for text in run.summary.get("warnings", ()):
            warn(f"In {run.name}: {text}")
    summary = {
        "images": len(first.rows),
        "labelled": first.summary["labelled"],
        "targeted": bool((first.rows.aim >= 0).any()),
        "norm": first.summary["norm"],
        "method": first.method,
        "runs": [_describe(run, budgets, is_continuous=shared is None) for run in runs],
        "differences": [entry for other in others for entry in _differences(first, other, budgets)],
        "worse": [entry for other in others for entry in _worse(first, other, shared)],
        "doubts": [f"In {run.name}: {text}" for run in runs for text in run.summary.get("doubts", ())],
    }
    columns = ["image", "label", "clean_prediction", "breaks_at"]
    return pd.concat([run.rows[columns].assign(run=run.name) for run in runs], ignore_index=True), summary


def _describe(run: Run, budgets: list[float], is_continuous: bool) -> dict[str, Any]:
    breaks_at = run.rows.breaks_at.to_numpy()
    right = int(_is_right(run).sum())
    return {
        "name": run.name,
        "folder": str(run.folder),
        "models": run.summary["models"],
        "clean_accuracy": right / len(breaks_at),
        "clean_interval": wilson(right, len(breaks_at)),
        **(medians(breaks_at) if is_continuous else {}),
        "budgets": curve(breaks_at, budgets),
        "curve": curve(breaks_at, steps_of(breaks_at) if is_continuous else [0, *budgets]),
    }


def _is_right(run: Run) -> Any:
    return (run.rows.clean_prediction == run.rows.label).to_numpy()


def _differences(first: Run, other: Run, budgets: list[float]) -> Iterator[dict[str, Any]]:
    ours, theirs = first.rows.breaks_at.to_numpy(), other.rows.breaks_at.to_numpy()
    if first.summary["labelled"]:
        yield {
            "run": other.name,
            "measure": "clean_accuracy",
            "eps": None,
            **_rates(_is_right(first), _is_right(other)),
        }
    for eps in budgets:
        rates = _rates(stands(ours, eps), stands(theirs, eps))
        yield {"run": other.name, "measure": "robust_accuracy", "eps": eps, **rates}
    if first.budgets is None:
        yield {
            "run": other.name,
            "measure": "median",
            "eps": None,
            "first": finite(median(ours)),
            "other": finite(median(theirs)),
            "difference": finite(median(theirs) - median(ours)),
            "interval": [*map(finite, paired_median_interval(ours, theirs))],
        }


def _rates(ours: Any, theirs: Any) -> dict[str, Any]:
    gained, lost = int((theirs & ~ours).sum()), int((ours & ~theirs).sum())
    return {
        "first": float(ours.mean()),
        "other": float(theirs.mean()),
        "difference": (gained - lost) / len(ours),
        "interval": paired_interval(gained, lost, len(ours)),
        "gained": gained,
        "lost": lost,
        "p_value": mcnemar(gained, lost),
    }


def _worse(first: Run, other: Run, shared: list[float] | None) -> list[dict[str, Any]]:
    """Worst first: by the share of its distance that an image has lost, and then by how much that was."""

    def known(run: Run) -> Any:
        """A budget that only one of them tried is rounded up to one that both did."""
        values = run.rows.breaks_at.to_numpy()
        if shared is None:
            return values
        rungs = np.array([0, *shared, np.inf])
        return rungs[np.searchsorted(rungs * (1 + 1e-6), values)]

    ours, theirs = known(first), known(other)
    rows = np.flatnonzero(theirs < ours * (1 - (_NOISE if shared is None else 0)))
    return [
        {
            "run": other.name,
            "image": first.rows.image.iloc[row],
            "id": int(other.rows.id.iloc[row]),
            "first": finite(float(ours[row])),
            "other": float(theirs[row]),
        }
        for row in sorted(rows, key=lambda row: (theirs[row] / ours[row], -ours[row], theirs[row]))
    ]
