"""The tables of a result, and of each step of a study."""

from collections.abc import Sequence

from epsball.results.report.layout import FigureTable, Labels, attack_label, unique
from epsball.results.report.readings import KINDS, Summary, caveats


def result_table(summary: Summary) -> FigureTable:
    table = FigureTable(summary["kind"], warnings=caveats(summary))
    table.add({} if summary["kind"] == "transfer" else {"model": next(iter(summary["models"]))}, summary)
    return table


def tables_of(summary: Summary) -> list[FigureTable]:
    if summary["kind"] == "study":
        return [table for step in summary["steps"] if (table := step_table(step, summary)).rows]
    return [result_table(summary)]


def step_table(step: Summary, study: Summary) -> FigureTable:
    """A cell that was not run, or a model that could not be had, keeps its row or column."""
    cells = [cell for cell in study["cells"] if cell["step"] == step["name"]]
    table = FigureTable(step["name"], step["title"] or step["name"], seeds=len({cell["seed"] for cell in cells}))
    common = _common_warnings(study)
    for cell in (cell for cell in cells if cell["kind"] in KINDS):
        labels = cell["varied"] or ({} if cell["kind"] == "transfer" else {"step": cell["step"]})
        for row in _plan(table, labels, cell):
            table.row_warnings[row] = unique([*table.row_warnings.get(row, ()), *_obstacles(cell), *common])
        if "summary" in cell:
            table.add(labels, cell["summary"])
    table.warnings = unique([*_cell_warnings(cells), *(common if table.rows else ())])
    if published := step["published"]:
        table.source = published["source"]
        for row in list(table.rows):
            for column, value in zip(published["columns"], published["rows"].get(" / ".join(row), ()), strict=False):
                table.at(row, column).published = value
    return table


def _plan(table: FigureTable, labels: dict[str, str], cell: Summary) -> list[Labels]:
    """Makes the rows that a cell was to fill, and says in them why it did not."""
    stopped = "failed" if cell["status"] == "failed" else "not run"
    first = tuple(labels.values())
    if cell["kind"] != "transfer":
        table.headers = list(labels)
        if "summary" not in cell:
            table.at(first, "Clean").absence = "not available" if cell["absent"] else stopped
        return [first]
    table.headers = [*labels, "source", "attack"]
    rows = [(*first, source, attack_label(attack)) for source in cell["sources"] for attack in cell["attacks"]]
    for row in rows:
        for target in cell["targets"]:
            table.at(row, target).absence = "not available" if {row[-2], target} & set(cell["absent"]) else stopped
    return rows


def _obstacles(cell: Summary) -> list[str]:
    """Why some or all of a cell was not run."""
    said = [f"{name} is not available. {reason}" for name, reason in cell["absent"].items()]
    if cell["status"] == "failed":
        return [*said, f"Seed {cell['seed']} failed: {cell['reason']}"]
    return said or ([cell["reason"]] if "reason" in cell else [])


def _cell_warnings(cells: Sequence[Summary]) -> list[str]:
    """Each once, and after the labels of its cells unless it holds for all."""
    names: dict[str, set[str]] = {}
    for cell in cells:
        for text in (*_obstacles(cell), *caveats(cell.get("summary", {}))):
            names.setdefault(text, set()).add(" ".join(cell["varied"].values()))
    everyone = {" ".join(cell["varied"].values()) for cell in cells}
    return [text if some == everyone else f"{', '.join(sorted(some))}: {text}" for text, some in names.items()]


def _common_warnings(study: Summary) -> list[str]:
    """Those given as the models and data were opened, which bear on any step. The rest are about one cell or folder."""
    known = [text for cell in study["cells"] for text in (cell.get("reason"), *cell["absent"].values()) if text]
    known += study.get("housekeeping", [])
    return [text for text in study["warnings"] if not any(text.endswith(one) for one in known)]
