"""report.html, one self-contained page, and the exported tables. Both are built from a result folder alone."""

from functools import partial
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from epsball.results.folder import read_summary
from epsball.results.report import charts, exports, figures, formatting, readings, tables
from epsball.runtime.files import write_atomically
from epsball.runtime.messages import printable, require


def write_report(folder: Path) -> Path:
    summary = read_summary(folder)
    require(summary["kind"] != "generate", f"{folder} holds generated images, which have no report. See samples.png.")
    pages = Environment(
        loader=PackageLoader("epsball.results.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters.update(percent=formatting.percent, span=formatting.span, points=formatting.points, heat=figures.heat)
    pages.globals.update(grid=formatting.grid, training_rows=formatting.training_rows, step_table=tables.step_table)
    pages.globals.update(charts=charts, readings=readings, examples=partial(_examples, folder / "gallery"))
    pages.globals.update(samples=lambda cell: figures.samples(folder / "gallery" / str(cell)))
    page = pages.get_template(f"{summary['kind']}.html").render(run=summary)
    write_atomically(path := folder / "report.html", printable(page).encode())
    for table in tables.tables_of(summary):
        exports.export(table, folder / "tables")
    return path


def _examples(gallery: Path, summary: dict[str, Any], cell: int | str = "") -> list[dict[str, Any]]:
    return [
        {**captions, "pictures": figures.example_pictures(gallery / str(cell), index)}
        for index, captions in enumerate(summary.get("examples", ()))
    ]
