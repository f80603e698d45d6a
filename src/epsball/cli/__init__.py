"""The `epsball` command. Its modules import torch only once a command runs, so that help is instant."""

import errno
import os
import sys
import traceback
from typing import NoReturn

import typer

from epsball import api
from epsball.cli import jobs, listing, studies, terminal
from epsball.cli.command import Command, Failure
from epsball.cli.parameters import for_typer
from epsball.runtime.context import set_within
from epsball.runtime.distributed import teamwork
from epsball.runtime.messages import EpsballError, cause, on_command_line
from epsball.runtime.progress import sharing_log

MISTAKE = 2
CRASH = 3
_PATH_AND_DISK_ERRORS = (errno.ENOENT, errno.EACCES, errno.ENOSPC, errno.EDQUOT, errno.EROFS)

app = typer.Typer(
    help="Find out how easily an image classifier is fooled. Add --debug to any command to see tracebacks.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_COMMANDS = {
    "demo": for_typer(jobs.demo),
    "evaluate": for_typer(jobs.evaluate, api.evaluate),
    "distance": for_typer(jobs.distance, api.distance),
    "compare": for_typer(jobs.compare, api.compare),
    "attack": for_typer(jobs.attack, api.attack),
    "transfer": for_typer(jobs.transfer, api.transfer),
    "train": for_typer(jobs.train, api.train),
    "export": for_typer(jobs.export, api.export),
    "generate": for_typer(jobs.generate, api.generate),
    "fit-heads": for_typer(jobs.fit_heads, api.fit_heads),
    "run": for_typer(studies.run),
    "report": for_typer(studies.report),
    "list": for_typer(listing.list_),
}
for name, command in _COMMANDS.items():
    app.command(name, cls=Command)(command)


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    if not sys.stderr.isatty():  # the Hub's libraries would draw their bars into a log
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    debug = "--debug" in arguments
    if not debug:  # and announce each retry
        os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    try:
        with set_within(on_command_line, True), teamwork(), terminal.showing_messages(debug), sharing_log():
            app([argument for argument in arguments if argument != "--debug"], prog_name="epsball")
    except Exception as raised:
        error = (raised.__cause__ or raised) if isinstance(raised, Failure) else raised
        if not debug:
            _stop(error, debug)
        sys.excepthook = lambda *_: _stop(error, debug)  # a debugger gets the error, and a shell still gets its code
        raise
    finally:
        terminal.flush()


def _stop(error: BaseException, debug: bool) -> NoReturn:
    if debug:
        terminal.say("".join(traceback.format_exception(error)), sys.stderr)
    if _is_a_mistake(error):
        terminal.say(f"Error: {error}", sys.stderr)
        raise SystemExit(MISTAKE) from None
    advice = "" if debug else " Add --debug for the traceback."
    terminal.say(f"Error: {cause(error)}\nThis is a fault in epsball or in code that it ran.{advice}", sys.stderr)
    raise SystemExit(CRASH) from None


def _is_a_mistake(error: BaseException) -> bool:
    """Of the system's errors, the user can mend those about a path or a disk."""
    if isinstance(error, OSError):
        return error.filename is not None or error.errno in _PATH_AND_DISK_ERRORS
    return isinstance(error, EpsballError)
