"""Studies: grids of jobs that one TOML file describes."""

from epsball.study.planning import dry_run
from epsball.study.running import run

__all__ = ["dry_run", "run"]
