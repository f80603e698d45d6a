"""A study's dry run: the cells that it would run, and how long they may take."""

from epsball.results.kinds.base import Printed, Report, Summary


class PlanReport(Report):
    def terminal(self) -> list[Printed]:
        rows = [
            [
                cell["step"],
                cell["kind"],
                _about(cell),
                str(cell["seed"]),
                str(cell["images"]),
                _duration(cell["seconds"]),
            ]
            for cell in self.summary["cells"]
        ]
        return [
            [["Step", "Kind", "Cell", "Seed", "Images", "Estimate"], *rows],
            f"{len(rows)} cells, with a rough estimate of {_duration(self.summary['seconds'])} on this machine.",
        ]


def _about(cell: Summary) -> str:
    varied = [f"{key} {value}" for key, value in cell["varied"].items()]
    sizes = [f"{len(cell[key])} {key}" for key in ("sources", "attacks", "targets") if key in cell]
    lacking = [f"{len(cell['needs'])} models need your own files"] if cell["needs"] else []
    return ", ".join(varied + sizes + lacking)


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
