"""report.html, one self-contained page, and the exported tables. Both are built from a result folder alone."""

from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from epsball.results.folder import read_summary
from epsball.results.kinds import report_of
from epsball.results.report import exports, layout, pictures
from epsball.runtime.files import write_atomically
from epsball.runtime.messages import printable, require


def write_report(folder: Path) -> Path:
    report = report_of(read_summary(folder))
    require(not report.why_no_page, f"{folder} {report.why_no_page}")
    templates = Environment(
        loader=PackageLoader("epsball.results", "kinds"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(percent=layout.percent, span=layout.span, points=layout.points, heat=pictures.heat)
    templates.filters.update(amount=layout.amount, amount_span=layout.amount_span)
    templates.globals.update(report=report, run=report.summary, gallery=pictures.Gallery(folder / "gallery"))
    path = folder / "report.html"
    write_atomically(path, printable(templates.get_template(report.template).render()).encode())
    for table in report.tables():
        exports.export(table, folder / "tables")
    return path
