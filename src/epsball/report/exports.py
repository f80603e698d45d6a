"""Tables as CSV, Markdown and LaTeX. Names stay text in each of them."""

import csv
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from epsball.report.sheets import Figure, Sheet
from epsball.report.tables import points, span

_LATEX = {char: f"\\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
}


def export(sheet: Sheet, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    stem = re.sub(r"[^\w.-]", "_", sheet.name)
    with (folder / f"{stem}.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows(_csv_rows(sheet))
    (folder / f"{stem}.md").write_text(_markdown(sheet), "utf-8")
    (folder / f"{stem}.tex").write_text(_latex(sheet), "utf-8")


def shown(figure: Figure | None) -> str:
    """In percent, with the interval and then the published figure."""
    if figure is None:
        return ""
    value, interval = figure.value, figure.interval
    text = figure.absence if value is None else points(value) if figure.signed else f"{100 * value:.1f}"
    return (
        text
        + (f" ({span(interval)})" if interval else "")
        + ("" if figure.published is None else f" [{figure.published:g}]")
    )


def text_rows(sheet: Sheet, escape: Callable[[str], str] = str) -> list[list[str]]:
    """The header, and then each row."""
    rows = [[*labels, *(shown(row.get(column)) for column in sheet.columns)] for labels, row in sheet.rows.items()]
    return [[escape(" ".join(text.split())) for text in row] for row in ([*sheet.headers, *sheet.columns], *rows)]


def _caption(sheet: Sheet) -> str:
    published = f" In square brackets: {sheet.source}." if sheet.source else ""
    return " ".join(f"{sheet.title}, in percent, with 95% intervals.{published}".split())


def _csv_rows(sheet: Sheet) -> Iterator[list[object]]:
    def inert(text: str) -> str:
        """A spreadsheet would take such text for a formula."""
        return f"'{text}" if re.match(r"\s*[=+\-@]|[\t\r]", text) else text

    yield [*map(inert, sheet.headers), "column", "value", "low", "high", "images", "seeds", "published", "status"]
    for labels, row in sheet.rows.items():
        for column, figure in row.items():
            published = None if figure.published is None else round(figure.published / 100, 6)
            numbers = [figure.value, *(figure.interval or (None, None)), min(figure.images, default=None)]
            status = "done" if figure.values else figure.absence
            yield [*map(inert, (*labels, column)), *numbers, len(figure.values), published, status]


def _markdown(sheet: Sheet) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\`*_|<>\[\]!~$&#])", r"\\\1", text)

    header, *rows = text_rows(sheet, escape)
    lines = (f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))
    return f"{escape(_caption(sheet))}\n\n{''.join(lines)}"


def _latex(sheet: Sheet) -> str:
    def escape(text: str) -> str:
        return text.translate(str.maketrans(_LATEX))

    header, *rows = (" & ".join(row) + r" \\" for row in text_rows(sheet, escape))
    alignment = "l" * len(sheet.headers) + "r" * len(sheet.columns)
    lines = [r"\begin{table}", rf"\caption{{{escape(_caption(sheet))}}}", rf"\begin{{tabular}}{{{alignment}}}"]
    return "\n".join([*lines, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}", r"\end{table}", ""])
