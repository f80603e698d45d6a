"""The kinds of result. A new one is a subclass of `Report` in a file here, and a line in `KINDS`."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from epsball.results.kinds.base import Report

KINDS = {
    "attack": "attack:AttackReport",
    "transfer": "transfer:TransferReport",
    "evaluate": "evaluate:EvaluationReport",
    "distance": "distance:DistanceReport",
    "compare": "compare:ComparisonReport",
    "train": "train:TrainingReport",
    "generate": "generate:GenerationReport",
    "heads": "base:Report",
    "study": "study:StudyReport",
    "plan": "study:PlanReport",
}
"""By a summary's "kind". They are named and not imported, since plotting libraries are slow to load."""


def report_class(kind: str) -> "type[Report]":
    found: type[Report] = resolve_name(f"{__name__}.{KINDS[kind]}")
    return found


def report_of(summary: dict[str, Any]) -> "Report":
    return report_class(summary["kind"])(summary)
