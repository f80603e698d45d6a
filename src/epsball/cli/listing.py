"""The list command."""

from collections.abc import Callable
from typing import Annotated, Any

from typer import Argument

from epsball.cli.terminal import print_table
from epsball.messages import unknown


def list_(what: Annotated[str, Argument(help="attacks")] = "attacks") -> None:
    """Show what can be asked for by name."""
    if what not in _LISTS:
        raise unknown("list", what, _LISTS)
    _LISTS[what]()


def _attacks() -> None:
    from epsball.attacks.catalogue import BASES, MODIFIERS, options_of

    def defaults(part: Any) -> str:
        return ", ".join(f"{name}={getattr(part, name)}".lower().replace("none", "auto") for name in options_of(part))

    print("An attack is a base and any modifiers, with options in brackets: mim(steps=50)+se+ma(keep=0.9)")
    print_table(
        ["Base", "What it is", "Options"],
        [(name, base.summary, defaults(base.attack.search)) for name, base in BASES.items()],
    )
    print_table(
        ["Modifier", "What it does", "Options"],
        [
            (f"+{name}", str(part.__doc__).splitlines()[0].rstrip("."), defaults(part))
            for name, part in MODIFIERS.items()
        ],
    )


_LISTS: dict[str, Callable[[], None]] = {"attacks": _attacks}
