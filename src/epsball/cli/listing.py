"""The list command."""

import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from epsball.api import train
from epsball.api.declaring import declared_options
from epsball.cli.terminal import print_table, say
from epsball.runtime.messages import unknown


def list_(what: Annotated[str, Argument(help="attacks, recipes or studies")] = "attacks") -> None:
    """Show what can be asked for by name."""
    if what not in _LISTS:
        raise unknown("list", what, _LISTS)
    _LISTS[what]()


def _attacks() -> None:
    from epsball.attacks.catalogue import BASES
    from epsball.attacks.modifiers import MODIFIERS

    say("An attack is a base and any modifiers, with options in brackets: mim(steps=50)+se+ma(keep=0.9)")
    say("Every base also takes passes=N, restarts=N, and rivals=N to aim in turn at the N likeliest other classes.")
    rows = [(name, base.summary, _defaults(base.attack.search)) for name, base in BASES.items()]
    print_table(["Base", "What it is", "Options"], rows)
    _print_modifiers(MODIFIERS)


def _recipes() -> None:
    from epsball.training.recipes import METHODS, MODIFIERS, SEQUENCES

    default = declared_options(train)["recipe"].default
    say("A recipe is one or more phases, such as clean(epochs=2),trades(steps=3)+awp.")
    say(f"The default, {default}, chooses one for the model and the data.")
    say("Every phase also takes epochs, eps, and clean, the chance that a batch is not attacked.")
    rows = [(name, summary, _defaults(phase.search, phase.loss)) for name, (summary, phase) in METHODS.items()]
    rows += [(name, f"Paper: {phases}", "") for name, phases in SEQUENCES.items()]
    print_table(["Recipe", "What it is", "Options"], rows)
    _print_modifiers(MODIFIERS)


def _studies() -> None:
    files = sorted((Path(__file__).parents[1] / "study" / "bundled").glob("*.toml"))
    studies = {path.stem: tomllib.loads(path.read_text("utf-8")) for path in files}
    rows = [(name, study["title"], ", ".join(study["data"])) for name, study in studies.items()]
    print_table(["Study", "What it is", "Names for --data"], rows)


def _print_modifiers(modifiers: Mapping[str, object]) -> None:
    summaries = {name: str(part.__doc__).splitlines()[0].rstrip(".") for name, part in modifiers.items()}
    rows = [(f"+{name}", summaries[name], _defaults(part)) for name, part in modifiers.items()]
    print_table(["Modifier", "What it does", "Options"], rows)


def _defaults(*parts: Any) -> str:
    from epsball.core.grammar import options_of

    values = {name: getattr(part, name) for part in parts if part is not None for name in options_of(part)}
    shown = {name: f"{value:.3g}" if isinstance(value, float) else str(value).lower() for name, value in values.items()}
    return ", ".join(f"{name}={'auto' if text == 'none' else text}" for name, text in shown.items())


_LISTS: dict[str, Callable[[], None]] = {"attacks": _attacks, "recipes": _recipes, "studies": _studies}
