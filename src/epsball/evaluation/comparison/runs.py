"""Reading result folders, and refusing those that cannot be set against each other."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from epsball.evaluation.aims import NO_AIM, is_reached
from epsball.results.folder import read_summary
from epsball.runtime.messages import EpsballError, first_line, require, some_of

_KINDS = ("distance", "evaluate", "train", "attack")


@dataclass(frozen=True)
class Run:
    name: str
    folder: Path
    summary: dict[str, Any]
    rows: pd.DataFrame
    """Indexed by image. `breaks_at` is the smallest budget known to break it: 0 if none is needed, or else infinite."""

    @property
    def budgets(self) -> list[float] | None:
        """Those at which its accuracy is known, or None for all."""
        if self.summary["kind"] == "distance":
            return None
        return [point["eps"] for point in self.summary.get("curve", [self.summary])]

    @property
    def method(self) -> str:
        """A weaker one would make its model look safer."""
        summary = self.summary
        if "suite" in summary:
            own = sorted({stage["name"] for stage in summary["stages"] if stage.get("alone") is not None})
            return f"the {summary['suite']} suite" + (f" with {', '.join(own)}" if own else "")
        if summary["kind"] == "distance":
            return f"distance by {summary['attack']}"
        return f"the attack {summary['cells'][0]['attack']}"


def read_runs(folders: Sequence[Path]) -> list[Run]:
    """With their rows in the first one's order."""
    require(len(folders) >= 2, "Give at least two result folders to compare.")
    places = [folder.resolve() for folder in folders]
    twice = next((folder for folder, place in zip(folders, places, strict=True) if places.count(place) > 1), None)
    require(twice is None, f"{twice} is given twice.")
    names = [place.name for place in places]
    names = names if len(set(names)) == len(names) else [str(folder) for folder in folders]
    first, *others = runs = [_read(name, folder) for name, folder in zip(names, folders, strict=True)]
    for other in others:
        if difference := next(_differences(first, other), None):
            raise EpsballError(f"{first.folder} and {other.folder} cannot be compared: {difference}.")
    if shared_budgets(runs) == []:
        each = "; ".join(f"{run.name} has {', '.join(f'{eps:.4g}' for eps in run.budgets or ())}" for run in runs)
        raise EpsballError(f"These results cannot be compared: they share no eps ({each}).")
    return [replace(run, rows=run.rows.loc[first.rows.index]) for run in runs]


def shared_budgets(runs: Sequence[Run]) -> list[float] | None:
    if (budgets := runs[0].budgets) is None:
        return None
    return [eps for eps in budgets if all(any(math.isclose(eps, its) for its in run.budgets or ()) for run in runs)]


def _read(name: str, folder: Path) -> Run:
    summary = read_summary(folder)
    kind = summary.get("kind")
    require(kind in _KINDS, f"{folder} is a result of {kind}. Only those of {', '.join(_KINDS)} can be compared.")
    try:
        rows = pd.read_parquet(folder / "results.parquet")
    except (OSError, ValueError) as error:
        raise EpsballError(f"{folder / 'results.parquet'} cannot be read: {first_line(error)}") from error
    rows = rows[rows.model == "after"] if kind == "train" else rows
    require(len(rows) > 0, f"{folder} holds no images.")
    rows = rows if "aim" in rows else rows.assign(aim=NO_AIM)
    # A table may list one file twice.
    index = pd.MultiIndex.from_arrays([rows.image, rows.groupby("image").cumcount()], names=["name", "copy"])
    return Run(name, folder, summary, rows.assign(breaks_at=_breaks_at(rows, summary)).set_index(index))


def _breaks_at(rows: pd.DataFrame, summary: dict[str, Any]) -> "pd.Series[float]":
    if summary["kind"] == "distance":
        return rows.distance
    if summary["kind"] == "attack":
        budgets = is_reached(rows).map({True: summary["eps"], False: math.inf})
    else:
        budgets = rows.broken_at.fillna(math.inf)
    return budgets.mask(is_reached(rows, "clean_prediction"), 0.0)


def _differences(first: Run, other: Run) -> Iterator[str]:
    ours, theirs = first.summary, other.summary
    for what, one, another in (("norm", ours["norm"], theirs["norm"]), ("method", first.method, other.method)):
        if one != another:
            yield f"their {what} differs, {one} against {another}"
    for one, another in ((first, other), (other, first)):
        if len(only := one.rows.index.difference(another.rows.index)):
            names = some_of(only.get_level_values("name"), 3)
            yield f"their images differ, and {len(only)} are only in {one.folder}, such as {names}"
    if ours["labelled"] != theirs["labelled"]:
        yield "only one of them had labels"
    aligned = other.rows.loc[first.rows.index]
    for column, what in (("label", "labels"), ("aim", "target classes")):
        differs = aligned[column] != first.rows[column]
        if differs.any() and (ours["labelled"] or column != "label"):
            yield f"their {what} differ for {differs.sum()} images, such as {some_of(aligned.image[differs], 3)}"
    if "pixels" in ours and "pixels" in theirs:
        if ours["shape"] != theirs["shape"] and ours["norm"] != "linf":
            sizes = " against ".join(" x ".join(map(str, one["shape"])) for one in (ours, theirs))
            yield f"their image size differs, {sizes}, and a distance under {ours['norm']} grows with it"
        # Two models may rightly frame the same files in their own ways.
        is_framed_alike = "tensors" in (ours["data"], theirs["data"]) or _framing(ours) == _framing(theirs)
        if ours["pixels"] != theirs["pixels"] and is_framed_alike:
            yield "their images have the same names, but other pixels"


def _framing(summary: dict[str, Any]) -> object:
    return summary["shape"], next(iter(summary["preprocessing"].values()))["framing"]
