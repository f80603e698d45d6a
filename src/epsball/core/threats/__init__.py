"""Threat models: what an attacker may change. A new one is a file here and a line in `THREATS`."""

from pathlib import Path
from typing import Any

from epsball.core.grammar import FILE_PART, Amount, configured, from_file, parse_amount, spelled, terms
from epsball.core.threats.l0 import L0, Pixels
from epsball.core.threats.l1 import L1
from epsball.core.threats.l2 import L2
from epsball.core.threats.linf import Linf
from epsball.core.threats.norm import Norm
from epsball.core.threats.threat import LEVELS, Threat, from_levels, to_levels
from epsball.runtime.messages import option, require, unknown

__all__ = [
    "L0",
    "L1",
    "L2",
    "LEVELS",
    "THREATS",
    "Amount",
    "Linf",
    "Norm",
    "Pixels",
    "Threat",
    "from_levels",
    "parse_amount",
    "parse_threat",
    "to_levels",
]

THREATS: dict[str, type[Threat]] = {"linf": Linf, "l2": L2, "l1": L1, "l0": L0, "pixels": Pixels}


def parse_threat(
    eps: Amount | None, norm: str | type[Threat], linf_default: float = 8 / 255, home: Path | None = None
) -> Threat:
    """`norm` is a name, a subclass of Threat, or "file.py:Name(option=1)" with a path that starts at `home`."""
    options: dict[str, str] = {}
    if isinstance(norm, type):
        kind = _as_threat(norm)
    elif FILE_PART.fullmatch(str(norm).strip()):
        name, options = terms(spelled(norm), "mine.py:Border(width=2)")[0]
        kind = from_file(name, home, _as_threat)
    else:
        name = str(norm).lower().replace("-", "").replace("_", "").strip()
        name = name if name in THREATS else f"l{name}"
        if name not in THREATS:
            raise unknown("norm", norm, THREATS)
        kind = THREATS[name]
    name = kind.__name__.lower()
    require("eps" not in options, f"Give the budget of {name} as {option('eps')}, not in brackets.")
    require(eps is not None or kind is Linf, f"Give {option('eps')} for {name}: no budget fits all sizes of image.")
    return configured(kind(linf_default if eps is None else parse_amount(eps, "eps")), name, options)


def _as_threat(defined: Any) -> type[Threat]:
    require(isinstance(defined, type) and issubclass(defined, Threat), f"{defined!r} is no subclass of Threat.")
    missing = " and ".join(sorted(defined.__abstractmethods__))
    require(not missing, f"The threat {defined.__name__} needs to define {missing}.")
    return defined  # type: ignore[no-any-return]
