"""The `epsball` command. Its modules import torch only once a command runs, so that help is instant."""

import os
import sys

import typer

from epsball.cli import attacking, demo, evaluating, listing, options, studies, terminal, training
from epsball.messages import EpsballError, first_line
from epsball.team import teamwork

app = typer.Typer(
    help="Find out how easily an image classifier is fooled. Add --debug to any command to see tracebacks.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    *(demo.demo, evaluating.evaluate, attacking.attack, attacking.transfer, training.train, training.generate),
    *(attacking.fit_heads, studies.run, studies.report),
):
    app.command()(options.grouped(command))
app.command("list")(listing.list_)


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    if not sys.stderr.isatty():  # the Hub's libraries would draw their bars into a log
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if "--debug" not in arguments:  # and announce each retry
        os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    try:
        with teamwork(), terminal.showing_messages():
            app([argument for argument in arguments if argument != "--debug"], prog_name="epsball")
    except Exception as error:
        if "--debug" in arguments:
            raise
        expected = isinstance(error, EpsballError | OSError)
        text = error if expected else f"{type(error).__name__}: {first_line(error)}\nAdd --debug for the traceback."
        print(f"Error: {text}", file=sys.stderr)
        raise SystemExit(2) from None
