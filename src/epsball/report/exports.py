"""Tables as CSV, Markdown and LaTeX. Names stay text in each of them."""

import csv
import re
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path

from epsball.messages import one_line
from epsball.report.layout import Figure, Sheet
from epsball.report.readings import Measure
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


def shown(figure: Figure, remarks: list[str], unit: str) -> str:
    """In percent, with the interval and the remarks, and then the published figure."""
    value, interval = figure.value, figure.interval
    text = figure.absence if value is None else points(value) if figure.signed else f"{100 * value:.1f}{unit}"
    return (
        text
        + (f" ({span(interval)})" if interval else "")
        + "".join(f", {remark}" for remark in remarks)
        + ("" if figure.published is None else f" [{figure.published:g}]")
    )


def text_rows(sheet: Sheet, escape: Callable[[str], str] = str, unit: str = "") -> list[list[str]]:
    """The header, and then each row."""
    headers, labels = sheet.labelled_rows()
    columns, counts = sheet.columns, sheet.counts
    rows = [[*headers, *columns]]
    for key, row in sheet.rows.items():
        texts = {column: shown(figure, sheet.remarks(figure, counts), unit) for column, figure in row.items()}
        rows.append([*labels[key], *(texts.get(column, "") for column in columns)])
    return [[escape(one_line(text)) for text in row] for row in rows]


def heading(sheet: Sheet) -> str:
    return one_line(f"{sheet.title.rstrip('.')}. {sheet.caption()}" if sheet.title else sheet.caption())


def _notes(sheet: Sheet) -> list[str]:
    return [one_line(f"Warning: {text}") for text in sheet.warnings]


def _csv_rows(sheet: Sheet) -> Iterator[list[object]]:
    """Each line says all about its figure, so that lines can be filtered and joined."""

    def inert(value: object) -> object:
        """A spreadsheet would take some text for a formula."""
        if not isinstance(value, str):
            return value
        text = one_line(value)
        return f"'{text}" if re.match(r"\s*[=+\-@]", text) else text

    numbers = ["column", "value", "low", "high", "images", "seeds", "published", "status"]
    about = [*asdict(Measure()), "no_answer", "warnings"]
    about = [f"measured_{name}" if name in sheet.headers else name for name in about]
    yield [*map(inert, sheet.headers), *numbers, *about]
    for key, row in sheet.rows.items():
        for column, figure in row.items():
            published = None if figure.published is None else round(figure.published / 100, 6)
            line = [*sheet.labels(key), column, figure.value, *(figure.interval or (None, None))]
            line += [min(figure.images, default=None), len(figure.values), published]
            line += ["done" if figure.values else figure.absence, *asdict(figure.measure).values()]
            line += [figure.no_answer, " | ".join(sheet.row_warnings[key])]
            yield [inert(value) for value in line]


def _markdown(sheet: Sheet) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\`*_|<>\[\]!~$&#])", r"\\\1", text)

    header, *rows = text_rows(sheet, escape)
    lines = (f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))
    notes = (f"\n{escape(text)}\n" for text in _notes(sheet))
    return "".join([f"{escape(heading(sheet))}\n\n", *lines, *notes])


def _latex(sheet: Sheet) -> str:
    def escape(text: str) -> str:
        return text.translate(str.maketrans(_LATEX))

    header, *rows = (" & ".join(row) + r" \\" for row in text_rows(sheet, escape))
    alignment = "l" * len(sheet.labelled_rows()[0]) + "r" * len(sheet.columns)
    lines = [r"\begin{table}", rf"\caption{{{escape(heading(sheet))}}}", rf"\begin{{tabular}}{{{alignment}}}"]
    lines += [r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}"]
    lines += [rf"\par{{\footnotesize {escape(text)}}}" for text in _notes(sheet)]
    return "\n".join([*lines, r"\end{table}", ""])
