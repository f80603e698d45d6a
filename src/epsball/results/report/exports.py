"""Tables as CSV, Markdown and LaTeX. Names stay text in each of them."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from pathlib import Path

from epsball.results.report.layout import Entry, Quantity, ResultTable, points, span
from epsball.runtime.messages import one_line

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


def export(table: ResultTable, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    stem = re.sub(r"[^\w.-]", "_", table.name)
    with (folder / f"{stem}.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows(_csv_rows(table))
    (folder / f"{stem}.md").write_text(_markdown(table), "utf-8")
    (folder / f"{stem}.tex").write_text(_latex(table), "utf-8")


def _entry_text(entry: Entry, remarks: list[str], unit: str) -> str:
    """In percent, with the interval and the remarks, and then the published figure."""
    text = entry.absence
    if entry.value is not None:
        text = points(entry.value) if entry.is_difference else f"{100 * entry.value:.1f}{unit}"
    if interval := entry.interval:
        text += f" ({span(interval)})"
    published = "" if entry.published is None else f" [{entry.published:g}]"
    return ", ".join([text, *remarks]) + published


def text_rows(table: ResultTable, escape: Callable[[str], str] = str, unit: str = "") -> list[list[str]]:
    """The header, and then each row."""
    headers, labels = table.labelled_rows()
    columns = table.columns
    counts = table.counts
    rows = [[*headers, *columns]]
    for key, row in table.rows.items():
        texts = {column: _entry_text(entry, table.remarks(entry, counts), unit) for column, entry in row.items()}
        rows.append([*labels[key], *(texts.get(column, "") for column in columns)])
    return [[escape(one_line(text)) for text in row] for row in rows]


def heading(table: ResultTable) -> str:
    return one_line(f"{table.title.rstrip('.')}. {table.caption()}" if table.title else table.caption())


def warning_lines(warnings: Iterable[str]) -> list[str]:
    return [one_line(f"Warning: {text}") for text in warnings]


def _csv_rows(table: ResultTable) -> Iterator[list[object]]:
    """Each line says all about its figure, so that lines can be filtered and joined."""

    def inert(value: object) -> object:
        """A spreadsheet would take some text for a formula."""
        if not isinstance(value, str):
            return value
        text = one_line(value)
        return f"'{text}" if re.match(r"\s*[=+\-@]", text) else text

    numbers = ["column", "value", "low", "high", "images", "seeds", "published", "status"]
    about = [*asdict(Quantity()), "no_answer", "warnings"]
    about = [f"measured_{name}" if name in table.headers else name for name in about]
    yield [*map(inert, table.headers), *numbers, *about]
    for key, row in table.rows.items():
        for column, entry in row.items():
            published = None if entry.published is None else round(entry.published / 100, 6)
            line = [
                *table.labels(key),
                column,
                entry.value,
                *(entry.interval or (None, None)),
                min(entry.images, default=None),
                len(entry.values),
                published,
                "done" if entry.values else entry.absence,
                *asdict(entry.quantity).values(),
                entry.no_answer,
                " | ".join(table.row_warnings[key]),
            ]
            yield [inert(value) for value in line]


def _markdown(table: ResultTable) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\`*_|<>\[\]!~$&#])", r"\\\1", text)

    header, *rows = text_rows(table, escape)
    lines = (f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))
    notes = (f"\n{escape(text)}\n" for text in warning_lines(table.warnings))
    return "".join([f"{escape(heading(table))}\n\n", *lines, *notes])


def _latex(table: ResultTable) -> str:
    def escape(text: str) -> str:
        return text.translate(str.maketrans(_LATEX))

    header, *rows = (" & ".join(row) + r" \\" for row in text_rows(table, escape))
    alignment = "l" * len(table.labelled_rows()[0]) + "r" * len(table.columns)
    lines = [
        r"\begin{table}",
        rf"\caption{{{escape(heading(table))}}}",
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\hline",
        header,
        r"\hline",
        *rows,
        r"\hline",
        r"\end{tabular}",
        *(rf"\par{{\footnotesize {escape(text)}}}" for text in warning_lines(table.warnings)),
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"
