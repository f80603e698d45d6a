"""report.html: one self-contained page, built from a result folder alone."""

from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from epsball.report import charts, figures, tables
from epsball.store import read_summary


def write_report(folder: Path) -> Path:
    summary = read_summary(folder)
    pages = Environment(
        loader=PackageLoader("epsball.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters.update(percent=tables.percent, span=tables.span, points=tables.points, heat=figures.heat)
    pages.globals.update(grid=tables.grid, training_rows=tables.training_rows)
    pages.globals.update(accuracy_curve=charts.accuracy_curve, learning_curves=charts.learning_curves)
    gallery = [
        {**captions, "pictures": figures.example_pictures(folder / "gallery", index)}
        for index, captions in enumerate(summary["examples"])
    ]
    path = folder / "report.html"
    path.write_text(pages.get_template(f"{summary['kind']}.html").render(run=summary, gallery=gallery), "utf-8")
    return path
