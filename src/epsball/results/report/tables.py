"""The tables of a result."""

from typing import Any

from epsball.results.kinds import report_of
from epsball.results.report.layout import ResultTable


def tables_of(summary: dict[str, Any]) -> list[ResultTable]:
    return report_of(summary).tables()
