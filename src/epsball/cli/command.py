"""What every command does beyond typer's own: it refuses an option given two ways, and hides no failure."""

from copy import copy
from typing import Any

from typer.core import TyperCommand, TyperOption

from epsball.runtime.messages import require, some_of


class Failure(Exception):
    """Carries its cause past typer, which would turn that into an exit code with another meaning."""


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """The parser keeps only an option's last value, so a copy in which all may be repeated reads them first."""
        lenient = copy(self)
        lenient.params = [copy(parameter) for parameter in self.params]
        single = [one for one in lenient.params if isinstance(one, TyperOption) and not one.multiple]
        for option in single:
            option.multiple = True
        given = lenient.make_parser(ctx).parse_args(list(args))[0]
        for option in single:
            values = dict.fromkeys(given.get(str(option.name), ()))
            require(len(values) <= 1, f"{option.opts[0]} takes one value, and was given {some_of(values)}. Keep one.")
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except (EOFError, BrokenPipeError, SystemExit) as error:  # a model's sys.exit(0) must not pass a gate
            raise Failure from error
