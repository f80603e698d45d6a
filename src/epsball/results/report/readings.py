"""What one result measured, under which conditions, and what bears on trusting it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

Summary = dict[str, Any]

_NO_LABELS = "There are no true labels. Each image's label is what {} predicts for it when clean."


@dataclass(frozen=True)
class Measure:
    """What a figure is a figure of."""

    metric: str = ""
    suite: str = ""
    norm: str = ""
    eps: float | None = None
    eps_label: str = ""
    white_box: bool | None = None


@dataclass(frozen=True)
class Reading:
    column: str
    measure: Measure
    value: float | None
    images: int
    cell: Summary | None = None
    """The transfer cell that it comes from."""
    no_answer: int | None = None
    signed: bool = False
    interval: Sequence[float] | None = None
    """Only for a difference. A rate's interval follows from its images."""
    absence: str = "no images"


def is_targeted(run: Summary) -> bool:
    return any("targeted" in cell for cell in run.get("cells", ()))


def accuracy_name(run: Summary) -> str:
    """Without true labels, all that can be measured is whether the answers change."""
    return "accuracy" if run["labelled"] else "agreement with clean predictions"


def success_name(run: Summary) -> str:
    return "targeted success rate" if is_targeted(run) else "fooling rate"


def success(cell: Summary) -> tuple[float | None, int]:
    """The rate at which an attack did what it set out to do, and the number of images that count."""
    if "targeted" in cell:
        return cell["targeted"]["rate"], cell["targeted"]["images"]
    return cell["fooling_rate"], cell["images"]


def conditions(run: Summary) -> dict[str, str]:
    """What all the figures of a result share."""
    threat = {"norm": run["norm"], "eps": run["eps_label"]}
    if run["kind"] == "transfer":
        return {"metric": success_name(run), **threat}
    if run["kind"] == "attack":
        metric = accuracy_name(run) + (" and targeted success rate" if is_targeted(run) else "")
        return {"metric": metric, "attack": run["cells"][0]["attack"], **threat}
    if run["kind"] == "train":
        metric = f"{accuracy_name(run)} before and after training"
        return {"metric": metric, "attack": run["training_attack"], "suite": run["suite"], **threat}
    budgets = ", ".join(point["eps_label"] for point in run["curve"])
    return {"metric": accuracy_name(run), "suite": run["suite"], "norm": run["norm"], "eps": budgets}


def in_words(given: dict[str, str]) -> str:
    """The conditions but the metric, for a caption."""
    forms = {"attack": "attack {}", "suite": "{} suite", "norm": "{}", "eps": "eps {}"}
    return ", ".join(form.format(given[key]) for key, form in forms.items() if key in given)


def setting(run: Summary) -> str:
    return f"{in_words(conditions(run))}, {run['images']} images"


def doubts(run: Summary) -> list[str]:
    """Why the figures cannot be taken at face value. They stand right beside them."""
    if run.get("doubts"):
        return list(run["doubts"])
    if run.get("labelled", True):
        return []
    return [_NO_LABELS.format(run["cells"][0]["source"] if "cells" in run else "the model")]


def caveats(run: Summary) -> list[str]:
    return list(dict.fromkeys([*doubts(run), *run.get("warnings", ())]))


def readings(run: Summary) -> Iterator[Reading]:
    threat = Measure(norm=run["norm"], eps=run["eps"], eps_label=run["eps_label"])
    return _READERS[run["kind"]](run, threat)


def _of_transfer(run: Summary, threat: Measure) -> Iterator[Reading]:
    for cell in run["cells"]:
        measure = replace(threat, metric=success_name(run), white_box=cell["white_box"])
        yield Reading(cell["target"], measure, *success(cell), cell=cell, no_answer=cell.get("no_answer"))


def _clean(run: Summary) -> Reading:
    """Without labels it would be 100% for any model."""
    reading = Reading("Clean", Measure("clean accuracy"), run["clean_accuracy"], run["images"])
    return reading if run["labelled"] else replace(reading, value=None, absence="no labels")


def _of_attack(run: Summary, threat: Measure) -> Iterator[Reading]:
    (cell,) = run["cells"]
    attacked = replace(threat, metric=f"{accuracy_name(run)} under {cell['attack']}", white_box=cell["white_box"])
    yield _clean(run)
    yield Reading("Attacked", attacked, run["robust_accuracy"], run["images"], no_answer=run.get("no_answer"))
    if is_targeted(run):
        yield Reading("Targeted success", replace(attacked, metric=success_name(run)), *success(cell))


def _of_evaluation(run: Summary, threat: Measure) -> Iterator[Reading]:
    yield _clean(run)
    for point in (point for point in run["curve"] if point["eps"] > 0):
        measure = Measure(f"robust {accuracy_name(run)}", run["suite"], run["norm"], point["eps"], point["eps_label"])
        no_answer = run.get("no_answer") if point["eps"] == threat.eps else None
        column = f"Robust at {point['eps_label']}"
        yield Reading(column, measure, point["robust_accuracy"], run["images"], no_answer=no_answer)


def _of_training(run: Summary, threat: Measure) -> Iterator[Reading]:
    images = run["images"]
    for title, key, measure in (
        ("Clean", "clean", Measure("clean accuracy")),
        ("Attacked", "attacked", replace(threat, metric=f"accuracy under the attack of {run['training_attack']}")),
        ("Strong suite", "robust", replace(threat, metric="robust accuracy", suite=run["suite"])),
    ):
        before = replace(measure, metric=f"{measure.metric} before training")
        yield Reading(f"{title} before", before, run["before"][f"{key}_accuracy"], images)
        no_answer = run.get("no_answer") if key == "robust" else None
        yield Reading(title, measure, run[f"{key}_accuracy"], images, no_answer=no_answer)
        change, gain = run["changes"][key], replace(measure, metric=f"change in {measure.metric}")
        yield Reading(
            f"{title} change", gain, change["difference"], images, signed=True, interval=change.get("interval")
        )
    if "generated_accuracy" in run:
        agreement = Measure("agreement with its earlier labels on generated images")
        yield Reading("Generated", agreement, run["generated_accuracy"], run["unseen_generated_images"])


_READERS = {"transfer": _of_transfer, "attack": _of_attack, "evaluate": _of_evaluation, "train": _of_training}
KINDS = tuple(_READERS)
"""The kinds of result that have figures."""
