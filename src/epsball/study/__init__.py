"""Studies: grids of jobs that one TOML file describes."""

from epsball.study.running import dry_run, run

__all__ = ["dry_run", "run"]
