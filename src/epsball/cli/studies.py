"""The run and report commands."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from epsball.api.options import Device
from epsball.cli.options import Json
from epsball.cli.terminal import print_result, say
from epsball.runtime.distributed import process_group
from epsball.runtime.messages import require


def run(
    study: Annotated[str, Argument(help="A TOML file, or a name from `epsball list studies`.")],
    out: Annotated[Path | None, Option(help="The folder for the results. Default: epsball-NAME.")] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check the study, and list its cells with a rough time.")
    ] = False,
    data: Annotated[list[str] | None, Option(help="NAME=PATH for an entry of [data]; may be repeated.")] = None,
    model: Annotated[list[str] | None, Option(help="NAME=M for an entry of [models]; may be repeated.")] = None,
    seed: Annotated[list[int] | None, Option(help="In place of the study's seeds; may be repeated.")] = None,
    limit: Annotated[int | None, Option(help="At most this many images in every step, for a trial.")] = None,
    steps: Annotated[int | None, Option(help="In place of every attack's steps, for a trial.")] = None,
    epochs: Annotated[int | None, Option(help="In place of every training's epochs, for a trial.")] = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Run a study. Run the same command again to do only what is missing."""
    from epsball import study as studies

    changes: dict[str, Any] = {
        "data": _pairs(data, "--data"),
        "models": _pairs(model, "--model"),
        "seeds": seed,
        "limit": limit,
        "steps": steps,
        "epochs": epochs,
    }
    if dry_run:
        print_result(studies.dry_run(study, device=device, **changes), None, as_json)
        return
    out = out or Path(f"epsball-{Path(study).stem}")
    result = studies.run(study, out, device=device, **changes)
    print_result(result.summary, out, as_json)
    statuses = {cell["status"] for cell in result.cells}
    if "failed" in statuses or "done" not in statuses:
        raise Exit(1)


def report(folder: Annotated[Path, Argument(help="The --out of an earlier command.")], as_json: Json = False) -> None:
    """Rebuild a result's report, and export its tables as CSV, Markdown and LaTeX. No model is loaded."""
    from epsball.results.folder import locked, read_summary
    from epsball.results.report import write_report

    summary = read_summary(folder)
    if not process_group().is_main:
        return
    with locked(folder):
        page = write_report(folder)
    say(json.dumps(summary, indent=1) if as_json else f"Report: {page}\nTables: {folder / 'tables'}")


def _pairs(given: list[str] | None, option: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in given or ():
        require("=" in text, f"{option} takes NAME=VALUE, with a name from the study, not {text!r}.")
        name, value = (part.strip() for part in text.split("=", 1))
        first = pairs.setdefault(name, value)
        require(first == value, f"{option} {name} takes one value, and was given {first!r}, {value!r}. Keep one.")
    return pairs
